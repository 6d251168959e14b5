"""Installs the chart and the Job in a real Kubernetes API server: `make deploy-test`.

It has no nodes, so it judges the manifests and runs nothing.
"""

import contextlib
import json
import secrets
import subprocess

import pytest
from test_chart import CHART, EVERYTHING, TOKENS, WEB

from seaweed import free_ports
from servers import wait_until
from tools import ROOT, tool

pytestmark = pytest.mark.slow


class ApiServer:
    def __init__(self, folder, port, token):
        cluster = {"server": f"https://127.0.0.1:{port}"}
        cluster["certificate-authority"] = str(folder / "apiserver.crt")
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (folder / "config").write_text(json.dumps(config))
        self._environment = {"HOME": folder, "KUBECONFIG": folder / "config"}

    def run(self, name, *words, **options):
        command = [tool(name), *words]
        return subprocess.run(
            command, env=self._environment, capture_output=True, text=True, **options
        )

    def __call__(self, *words, **options):
        done = self.run(*words, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    folder, token = tmp_path_factory.mktemp("api"), secrets.token_hex()
    port, clients, peers = free_ports("127.0.0.1", 3)
    (folder / "tokens").write_text(f"{token},test,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "accounts.key"], check=True)
    storage = f"http://127.0.0.1:{clients}"
    etcd = [tool("etcd"), f"--listen-client-urls={storage}", f"--advertise-client-urls={storage}"]
    etcd += [f"--listen-peer-urls=http://127.0.0.1:{peers}"]
    server = [tool("kube-apiserver"), f"--etcd-servers={storage}", f"--secure-port={port}"]
    server += ["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--cert-dir=."]
    server += ["--endpoint-reconciler-type=none", "--token-auth-file=tokens"]
    server += ["--authorization-mode=RBAC", "--service-account-issuer=test"]
    server += [f"--service-account-{use}-file=accounts.key" for use in ("key", "signing-key")]
    with contextlib.ExitStack() as stack:
        for command in etcd, server:
            process = stack.enter_context(subprocess.Popen(command, cwd=folder))
            stack.callback(process.kill)
        api = ApiServer(folder, port, token)
        wait_until(
            lambda: api.run("kubectl", "get", "--raw=/readyz").returncode == 0, "it serves", 300
        )
        yield api


def options(*settings):
    # The ServiceMonitor's definition comes with the Prometheus Operator.
    return [f"--set={setting}" for setting in (*settings, "serviceMonitor.enabled=false")]


@pytest.mark.parametrize(
    "settings",
    [TOKENS, EVERYTHING, (*WEB, "tls.secret=tls")],
    ids=["one server", "data servers", "gateway"],
)
def test_every_field_is_known_and_the_pods_meet_the_restricted_standard(api, settings, run):
    api("kubectl", "create", "namespace", run)
    api("kubectl", "label", "namespace", run, "pod-security.kubernetes.io/warn=restricted")
    manifests = api("helm", "template", "shardkeep", CHART, *options(*settings))
    strictly = "--validate=strict", "--warnings-as-errors"
    api("kubectl", "create", *strictly, f"--namespace={run}", "--filename=-", input=manifests)


def test_a_release_moves_to_data_servers_and_leaves_its_volume_behind(api):
    def objects():
        kinds = "statefulsets,deployments,persistentvolumeclaims"
        return set(api("kubectl", "get", kinds, "--output=name").split())

    volume, server = "persistentvolumeclaim/shardkeep", "statefulset.apps/shardkeep"
    notes = api("helm", "install", "shardkeep", CHART, *options(*TOKENS))
    assert "SHARDKEEP_SERVER=shardkeep.default.svc:7070" in notes
    assert objects() == {volume, server}
    api("helm", "upgrade", "shardkeep", CHART, *options(*EVERYTHING))
    assert objects() == {volume, server, "deployment.apps/shardkeep-data"}
    api("helm", "uninstall", "shardkeep")
    assert objects() == {volume}


def test_the_job_is_valid(api):
    strictly = "--validate=strict", "--warnings-as-errors"
    made = api("kubectl", "create", *strictly, "--filename", ROOT / "deploy/training-job.yaml")
    assert "job.batch/train created" in made
