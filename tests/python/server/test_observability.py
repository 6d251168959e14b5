"""Metrics, logs, and the files in deploy/ that depend on the server's names."""

import json
import os
import re
import subprocess
from datetime import datetime

import numpy as np
import pytest
import torch

import shardkeep
from observations import WATCHED, events, scrape
from servers import program, wait_until
from wire import ROOT, Wire

AWKWARD = 'r"} 1\\n{é=\\'
STATE = {"w": torch.arange(1 << 20, dtype=torch.int32)}
SIZE = 4 << 20


@pytest.fixture
def watched(start_server):
    return start_server(*WATCHED)


def test_metrics_count_what_happened(watched):
    store = shardkeep.connect(watched.address)
    store.save("run/a", STATE)
    store.save("run/b", STATE)
    with pytest.raises(shardkeep.AlreadyExistsError):
        store.save("run/b", STATE)
    store.read("run/b")
    store.verify()
    wire = Wire(watched.address)
    streams = wire.assigned("run/c", np.zeros(1)), wire.open("run/a")

    figures = scrape(watched)
    expected = {
        "received_bytes_total": SIZE,
        "reused_bytes_total": SIZE,
        "sent_bytes_total": SIZE,
        "verified_bytes_total": SIZE,
        "saves_total committed": 2,
        "saves_total failed": 1,
        "loads_total": 2,
        "plan_cache_lookups_total miss": 1,
        "plan_cache_lookups_total hit": 1,
        "save_seconds_count commit": 2,
        "save_seconds_bucket commit +Inf": 2,
        "load_seconds_count open": 2,
        "load_seconds_count whole": 1,
        "open_saves": 1,
        "open_loads": 1,
        "checkpoints": 2,
        "logical_bytes": 2 * SIZE,
        "pack_bytes": sum(it.stat().st_size for it in watched.data_dir.glob("packs/*")),
        "damaged_pieces": 0,
        "read_only": 0,
        "scrape_error": 0,
    }
    assert {name: figures[name] for name in expected} == expected
    assert 0 < figures["free_bytes"] < figures["capacity_bytes"]
    assert 0 < figures["run_seconds_since_commit run"] < 600

    for stream, _ in streams:
        stream.close()


def test_the_scrub_finds_rot_and_collection_is_counted(start_server):
    server = start_server(*WATCHED, "--scrub-hours", "0.00005")
    store = shardkeep.connect(server.address)
    store.save("run/a", STATE)
    (pack,) = server.data_dir.glob("packs/*")
    with pack.open("r+b") as file:
        file.write(b"rot")
    wait_until(lambda: scrape(server)["damaged_pieces"] == 1, "the scrub finds it")
    assert events(server, "pack inspected")[0]["pack"] == f"packs/{pack.name}"
    next(server.data_dir.glob("manifests/*")).write_bytes(b"")
    wait_until(lambda: scrape(server)["damaged_manifests"] == 1, "the scrub finds it")

    store.delete("run/a")
    wait_until(lambda: scrape(server)["collected_bytes_total"] >= SIZE, "it is collected")
    assert scrape(server)["damaged_pieces"] == 0


def test_a_damaged_manifest_counts_from_a_verify_until_it_is_mended_or_gone(start_server):
    server = start_server(*WATCHED, "--scrub-hours", "0")
    store = shardkeep.connect(server.address)
    store.save("run/a", STATE)
    (manifest,) = server.data_dir.glob("manifests/*")
    for content in b"", manifest.read_bytes(), b"":
        manifest.write_bytes(content)
        store.verify()
        assert scrape(server)["damaged_manifests"] == (0 if content else 1)
    store.delete("run/a")
    wait_until(lambda: scrape(server)["damaged_manifests"] == 0, "it is collected")


def test_refused_calls_are_counted(start_server, tmp_path):
    (tmp_path / "tokens").touch()
    server = start_server(*WATCHED, "--token-file", tmp_path / "tokens")
    Wire(server.address).refusal("Ping", [{}])
    assert scrape(server)["refused_calls_total"] == 1


def test_users_text_stays_text_in_metrics_and_json_logs(watched):
    wire = Wire(watched.address, job='x\nlevel="error"')
    wire.put(f"{AWKWARD}/a", np.zeros(3))
    wire.join(f"{AWKWARD}/b", failure="one\ntwo").replies.code()
    wire.ask("CopyCheckpoint", source=f"{AWKWARD}/a", destination=f"{AWKWARD}/c")
    wire.ask("DeleteCheckpoint", name=f"{AWKWARD}/c")
    assert f"run_seconds_since_commit {AWKWARD}" in scrape(watched)

    (committed,) = events(watched, "committed")
    assert (committed["checkpoint"], committed["logical_bytes"]) == (f"{AWKWARD}/a", 24)
    assert datetime.strptime(committed["time"], "%Y-%m-%dT%H:%M:%S.%f%z")
    (failed,) = events(watched, "save failed")
    assert (failed["level"], failed["job"]) == ("warning", 'x\nlevel="error"')
    assert [it["checkpoint"] for it in events(watched, "deleted")] == [f"{AWKWARD}/c"]


def test_a_plain_log_has_one_line_for_each_event_at_or_above_its_level(start_server):
    server = start_server("--log-level", "warning")
    wire = Wire(server.address, job='x\nlevel="error"')
    wire.put("run/a", np.zeros(3))
    wire.join("run/b", failure="no memory").replies.code()
    (line,) = server.log.read_text().splitlines()
    assert line.partition(" ")[2] == (
        r'level="warning" event="save failed" job="x\nlevel=\"error\""'
        ' error="run/b: rank 0 failed: no memory"'
    )


def test_a_log_that_nobody_reads_loses_lines_and_stops_nothing(tmp_path):
    address = f"unix:{tmp_path}/socket"
    command = [program("shardkeep-server"), "--data-dir", tmp_path / "data", "--listen", address]
    with subprocess.Popen([*command, "--log-json"], stderr=subprocess.PIPE) as server:
        try:
            assert b"serving" in server.stderr.readline()
            store = shardkeep.connect(address, timeout=10)
            for step in range(100):
                store.save(f"{'long' * 250}/{step}", {})
            assert store.status().checkpoints == 100
            lines = os.read(server.stderr.fileno(), 1 << 20)
        finally:
            server.terminate()
        logged = [json.loads(line) for line in (lines + server.stderr.read()).splitlines()]
    (dropped,) = (it["lines"] for it in logged if it["event"] == "dropped log lines")
    assert 0 < dropped == 100 - sum(it["event"] == "committed" for it in logged)


def test_the_dashboard_the_alerts_and_the_guide_name_what_is_exported(watched):
    shardkeep.connect(watched.address).save("run/a", STATE)
    samples = [name.split() for name in scrape(watched)]
    exported = {name for name, *_ in samples}
    panels = json.loads((ROOT / "deploy/dashboard.json").read_text())["panels"]
    queries = " ".join(target["expr"] for panel in panels for target in panel["targets"])
    for text in queries, (ROOT / "deploy/alerts.yml").read_text():
        assert set() < set(re.findall(r"shardkeep_(\w+)", text)) <= exported
        for name, value in re.findall(r'shardkeep_(\w+)\{[^}]*\b(?:outcome|phase)="(\w+)"', text):
            assert [name, value] in [sample[:2] for sample in samples]

    guide = (ROOT / "docs/operations.md").read_text()
    families = {re.sub("_(bucket|count|sum)$", "", name) for name in exported}
    assert set(re.findall(r"`shardkeep_(\w+)", guide)) == families


@pytest.mark.parametrize("file", ["shardkeep.service", "compose.yaml"])
def test_the_deployment_files_set_only_variables_that_the_programs_read(file):
    known = subprocess.check_output([program("shardkeep-server"), "--help"], text=True)
    known += subprocess.check_output([program("shardkeep"), "--help"], text=True)  # The gateway.
    variables = set(re.findall(r"(SHARDKEEP_\w+)[=:]", (ROOT / "deploy" / file).read_text()))
    assert set() < variables <= set(re.findall(r"SHARDKEEP_\w+", known))
