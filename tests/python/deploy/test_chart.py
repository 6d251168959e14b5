"""The Helm chart and the training Job: what they render to, and their pods run on loopback."""

import json
import ssl
import subprocess
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
import torch
import yaml

import shardkeep
from certificates import issue
from pods import NAMESPACE, Cluster, selects
from seaweed import KEYS, free_ports
from servers import program, wait_until
from tools import ROOT, tool

CHART = ROOT / "deploy/helm/shardkeep"
ADDRESS = f"shardkeep.{NAMESPACE}.svc:7070"
STATE = {"weight": torch.randn(3, 1 << 20)}

OPEN = "image.repository=shardkeep", "auth.insecure=true"
TOKENS = "image.repository=shardkeep", "auth.secret=auth"
DATA_SERVERS = "objectStore.url=s3://bucket/prefix", "dataServers.replicas=3"
WEB = *TOKENS, "web.enabled=true,web.hosts={ckpt.example},web.nodeSelector.pool=web"
EVERYTHING = (
    *TOKENS,
    *DATA_SERVERS,
    "image.pullSecrets={registry}",
    "tls.secret=tls,tls.requireClientCertificates=true",
    "objectStore.region=eu-west-1,objectStore.credentialsSecret=keys,objectStore.caSecret=ca",
    "serviceMonitor.enabled=true,serviceMonitor.labels.release=prometheus",
    "dataServers.nodeSelector.pool=storage,dataServers.tolerations[0].operator=Exists",
    "dataServers.diskCacheMiB=1000000,dataServers.extraArgs={--max-streams=64}",
    "dataServers.extraEnv[0].name=AWS_PROFILE,dataServers.extraEnv[0].value=cache",
)


def helm(*words, settings):
    command = [tool("helm"), *words, CHART, f"--namespace={NAMESPACE}", "--kube-version=1.34.0"]
    command += [f"--set={setting}" for setting in settings]
    return subprocess.run(command, capture_output=True, text=True)


def render(*settings):
    done = helm("template", "shardkeep", settings=settings)
    assert done.returncode == 0, done.stderr
    return list(yaml.safe_load_all(done.stdout))


def of_kind(kind, manifests):
    return [it for it in manifests if it["kind"] == kind]


def pod_of(kind, manifests):
    (workload,) = of_kind(kind, manifests)
    return workload["spec"]["template"]


@pytest.mark.parametrize("settings", [OPEN, EVERYTHING, WEB], ids=["least", "most", "web"])
def test_the_chart_passes_lint(settings):
    done = helm("lint", "--strict", settings=settings)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        (["auth.insecure=true"], "set image.repository"),
        (["image.repository=shardkeep", "tls.secret=tls"], "any pod could read"),
        ([*OPEN, "tls.requireClientCertificates=true"], "needs tls.secret"),
        ([*OPEN, "dataServers.replicas=2"], "data servers need objectStore.url"),
        ([*OPEN, "objectStore.region=eu-west-1"], "values need objectStore.url"),
        ([*OPEN, *DATA_SERVERS, "volume.existingClaim=old"], "would not be used"),
        ([*OPEN, "objectStore.url=bucket"], "does not match pattern"),
        ([*WEB, "tls.secret=tls,tls.requireClientCertificates=true"], "does not go with"),
        ([*OPEN, "server.replicas=2"], "replicas"),
        ([*OPEN, "tls.secrets=tls"], "secrets"),
    ],
)
def test_values_that_would_not_work_are_refused(settings, complaint):
    done = helm("template", "shardkeep", settings=settings)
    assert done.returncode != 0
    assert complaint.lower() in done.stderr.lower()


def test_the_volume_outlives_the_release_and_is_made_only_if_it_is_used():
    manifests = render(*OPEN, "volume.size=2Ti")
    (claim,) = of_kind("PersistentVolumeClaim", manifests)
    assert claim["metadata"]["annotations"] == {"helm.sh/resource-policy": "keep"}
    assert claim["spec"]["resources"]["requests"] == {"storage": "2Ti"}
    (volume,) = pod_of("StatefulSet", manifests)["spec"]["volumes"]
    assert volume["persistentVolumeClaim"] == {"claimName": claim["metadata"]["name"]}
    for settings in ["volume.existingClaim=old"], DATA_SERVERS:
        assert not of_kind("PersistentVolumeClaim", render(*OPEN, *settings))


def test_only_a_statefulset_of_one_runs_a_catalog():
    manifests = render(*EVERYTHING)
    assert [it["spec"]["replicas"] for it in of_kind("StatefulSet", manifests)] == [1]
    for kind, role in ("StatefulSet", "catalog"), ("Deployment", "data"):
        assert f"--role={role}" in pod_of(kind, manifests)["spec"]["containers"][0]["args"]


def test_each_role_gets_its_own_values():
    manifests = render(*EVERYTHING)
    catalog, data = (pod_of(kind, manifests)["spec"] for kind in ("StatefulSet", "Deployment"))
    assert data["nodeSelector"] == {"pool": "storage"} and "nodeSelector" not in catalog
    (container,) = data["containers"]
    assert {"--disk-cache-mib=1000000", "--max-streams=64"} < set(container["args"])
    assert container["resources"]["requests"]["ephemeral-storage"] == "1002048Mi"
    assert {"name": "AWS_PROFILE", "value": "cache"} in container["env"]
    assert "data-server-token" in str(data) and "data-server-token" not in str(catalog)


def test_the_service_monitor_scrapes_every_server_under_the_job_that_the_alerts_name():
    manifests = render(*EVERYTHING)
    (monitor,) = (it["spec"] for it in of_kind("ServiceMonitor", manifests))
    ((service, port),) = (
        (service, port)
        for service in of_kind("Service", manifests)
        for port in service["spec"]["ports"]
        if selects(monitor["selector"]["matchLabels"], service["metadata"]["labels"])
        and port["name"] == monitor["endpoints"][0]["port"]
    )
    job = service["metadata"]["labels"][monitor["jobLabel"]]
    assert f'up{{job="{job}"}}' in (ROOT / "deploy/alerts.yml").read_text()
    for pod in pod_of("StatefulSet", manifests), pod_of("Deployment", manifests):
        assert selects(service["spec"]["selector"], pod["metadata"]["labels"])
        (container,) = pod["spec"]["containers"]
        number = {it["name"]: it["containerPort"] for it in container["ports"]}[port["targetPort"]]
        assert f"--metrics-listen=0.0.0.0:{number}" in container["args"]


@pytest.fixture
def cluster(tmp_path):
    """Has the Secrets that docs/deploy.md makes."""

    def token(*words):
        command = [program("shardkeep-server"), "token", "--token-file=tokens", *words]
        return subprocess.check_output(command, cwd=tmp_path, text=True).strip()

    def read(*names):
        return {name: (tmp_path / name).read_text() for name in names}

    with Cluster(tmp_path) as cluster:
        issue(tmp_path, "ca")
        issue(tmp_path, "tls", "ca", map(cluster.address_of, ["shardkeep-0", "shardkeep-web-0"]))
        for name in ("ca", "tls"):
            (tmp_path / f"{name}.pem").rename(tmp_path / f"{name}.crt")
        cluster.token = token("trainers", "write", "*")
        cluster.files = {
            "auth": {"data-server-token": token("data", "admin", "*") + "\n", **read("tokens")},
            "tls": read("ca.crt", "tls.crt", "tls.key"),
            "keys": KEYS,
            "shardkeep-trainers": {"token": cluster.token, **read("ca.crt")},
        }
        yield cluster


def bucket_settings(prefix):
    where = f"objectStore.url={prefix.url},objectStore.endpoint={prefix.store.endpoint}"
    return f"{where},objectStore.credentialsSecret=keys"


def install(cluster, *settings):
    pods = cluster.apply(render(*settings))
    for pod in pods:
        pod.wait_until_ready()
    return cluster.resolve(ADDRESS)


def replace(pod):
    pod.delete()
    assert not any(map(pod.passes, ["readiness", "liveness"]))
    pod.start()
    pod.wait_until_ready()


def assert_holds_the_state(store):
    assert torch.equal(store.read("run/a")["weight"], STATE["weight"])


def test_one_server_keeps_its_checkpoints_on_its_volume(cluster):
    address = install(cluster, *TOKENS)
    with pytest.raises(shardkeep.PermissionDeniedError):
        shardkeep.connect(address)
    store = shardkeep.connect(address, token=cluster.token, timeout=60)
    store.save("run/a", STATE)
    replace(cluster.pods["shardkeep-0"])
    assert_holds_the_state(store)


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_the_gateway_serves_callers_with_tokens(cluster, scheme):
    authority = cluster.root / "ca.crt" if scheme == "https" else None
    address = install(cluster, *WEB, f"tls.secret={'tls' if authority else ''}")
    shardkeep.connect(address, token=cluster.token, ca_cert=authority).save("run/a", STATE)

    def first_file(token):
        url = cluster.resolve(f"{scheme}://shardkeep-web.{NAMESPACE}.svc:7080")
        headers = {"Authorization": f"Bearer {token}", "Host": "ckpt.example"}
        path = f"{url}/api/models/run"
        trust = ssl.create_default_context(cafile=authority)
        with urlopen(Request(path, headers=headers), context=trust) as reply:
            return json.load(reply)["siblings"][0]["rfilename"]

    assert first_file(cluster.token) == "model.safetensors"
    with pytest.raises(HTTPError, match="401"):
        first_file("guess")
    replace(cluster.pods["shardkeep-web-0"])


def test_one_server_keeps_its_checkpoints_in_a_bucket(cluster, bucket):
    address = install(cluster, *OPEN, bucket_settings(bucket))
    store = shardkeep.connect(address, timeout=60)
    store.save("run/a", STATE)
    replace(cluster.pods["shardkeep-0"])
    assert_holds_the_state(store)


def test_data_servers_join_by_client_certificate_and_every_pod_can_be_replaced(cluster, bucket):
    settings = "image.repository=shardkeep,tls.secret=tls,tls.requireClientCertificates=true"
    address = install(cluster, settings, bucket_settings(bucket), DATA_SERVERS[1])
    tls = {"ca_cert": cluster.root / "ca.crt", "timeout": 60}
    identity = {"client_cert": cluster.root / "tls.crt", "client_key": cluster.root / "tls.key"}
    store = shardkeep.connect(address, **tls, **identity)
    expected = {f"{cluster.pods[f'shardkeep-data-{i}'].ip}:7070" for i in range(3)}
    wait_until(lambda: set(store.status().data_servers) == expected, "they register")
    store.save("run/a", STATE)
    for pod in cluster.pods.values():
        replace(pod)
    assert_holds_the_state(store)


def test_the_job_trains_against_a_catalog_and_data_servers(cluster, bucket):
    settings = *TOKENS, "tls.secret=tls", "dataServers.replicas=2", bucket_settings(bucket)
    address = install(cluster, *settings)
    cluster.files["shardkeep-example"] = {
        name: (ROOT / "examples" / name).read_text() for name in ("train.py", "transformer.py")
    }
    text = (ROOT / "deploy/training-job.yaml").read_text()
    (port,) = free_ports("127.0.0.1", 1)
    for pod in cluster.apply(list(yaml.safe_load_all(text.replace("29500", str(port))))):
        pod.finish(seconds=600)
    store = shardkeep.connect(address, token=cluster.token, ca_cert=cluster.root / "ca.crt")
    assert [(it.step, it.world_size) for it in store.list("example")] == [(10, 2), (20, 2)]
    assert store.read("example/latest")["step"] == 20
