"""The Compose file, the systemd unit, the alerts and the dashboard, each read by its own tool."""

import json
import os
import shutil
import subprocess

import pytest
import torch

import shardkeep
from gateways import Gateway
from namespaces import own_network
from seaweed import KEYS, environment
from servers import program, wait_until
from tools import ROOT, promtool, tool

DEPLOY = ROOT / "deploy"


def compose_service(name="shardkeep", /, **variables):
    command = [tool("docker-compose"), f"--env-file={os.devnull}", "config", "--format=json"]
    printed = subprocess.check_output(command, cwd=DEPLOY, env=variables)
    return json.loads(printed)["services"][name]


def test_compose_builds_this_checkout_and_publishes_only_on_loopback():
    service = compose_service()
    assert os.path.samefile(service["build"]["context"], ROOT)
    published = {(port["host_ip"], port["target"]) for port in service["ports"]}
    assert published == {("127.0.0.1", 7070), ("127.0.0.1", 9070)}
    # The server refuses an empty one.
    assert service["environment"].get("SHARDKEEP_OBJECT_STORE") is None


def test_the_gateway_of_compose_starts_before_its_server():
    service = compose_service("web")
    assert [(it["host_ip"], it["target"]) for it in service["ports"]] == [("127.0.0.1", 7080)]
    assert service["entrypoint"] == ["shardkeep", "web"]
    listen, *flags = service["command"]
    listen = listen.removeprefix("--listen=")
    with Gateway("127.0.0.1:7070", *flags, listen=listen, under=own_network()) as gateway:
        assert gateway.port == 7080


def test_the_environment_of_compose_gives_a_server_with_tokens_on_a_bucket(bucket, tmp_path):
    given = {"SHARDKEEP_OBJECT_STORE": bucket.url, "SHARDKEEP_S3_ENDPOINT": bucket.store.endpoint}
    variables = {
        name: value.replace("/data/", f"{tmp_path}/").replace("0.0.0.0:9070", "127.0.0.1:0")
        for name, value in compose_service(**given, **KEYS)["environment"].items()
        if value is not None
    }
    options = {"env": environment(variables), "text": True}
    server, ready = program("shardkeep-server"), tmp_path / "address"
    token = subprocess.check_output([server, "token", "operator", "admin", "*"], **options).strip()
    flags = f"--data-dir={tmp_path}", "--listen=127.0.0.1:0", f"--address-file={ready}"
    with subprocess.Popen([server, *flags], **options) as process:
        try:
            wait_until(lambda: ready.exists() or process.poll() is not None, "it serves")
            address = ready.read_text().strip()
            with pytest.raises(shardkeep.PermissionDeniedError):
                shardkeep.connect(address)
            shardkeep.connect(address, token=token).save("run/a", {"w": torch.ones(1 << 20)})
        finally:
            process.kill()
    assert bucket.sizes("packs/")


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_has_no_complaint_about_the_unit(tmp_path):
    unit = tmp_path / "shardkeep.service"
    text = (DEPLOY / unit.name).read_text()
    unit.write_text(text.replace("/usr/local/bin/shardkeep-server", program("shardkeep-server")))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    # A setting that it cannot parse gets only a warning.
    assert done.returncode == 0 and unit.name not in done.stderr, done.stderr


def test_the_alerts_fire_when_they_should():
    subprocess.run([promtool(), "test", "rules", ROOT / "tests/alerts.yml"], check=True)


def test_prometheus_parses_the_queries_of_the_dashboard(tmp_path):
    rules = [
        {"record": f"panel{panel['id']}:{target['refId']}", "expr": target["expr"]}
        for panel in json.loads((DEPLOY / "dashboard.json").read_text())["panels"]
        for target in panel["targets"]
    ]
    text = json.dumps({"groups": [{"name": "dashboard", "rules": rules}]})
    (tmp_path / "rules.yml").write_text(text.replace("$__rate_interval", "1m"))
    subprocess.run([promtool(), "check", "rules", tmp_path / "rules.yml"], check=True)
