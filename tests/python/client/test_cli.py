"""The `shardkeep` command: what it shows, and how it fails."""

import contextlib
import json
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import shardkeep
from command_line import CommandLine
from proxy import Proxy
from servers import program, wait_until
from weight_files import assert_same_tensors, names_in, sharded, weights


def cells(text):
    return [re.split(r"  +", line.strip()) for line in text.splitlines()]


def test_ls_shows_runs_and_checkpoints(cli, store, run):
    store.save(f"{run}/step-20", weights(), labels={"loss": 1.5})
    with pytest.warns(shardkeep.CheckpointWarning, match="goes back"):
        store.save(f"{run}/step-10", weights())
    assert [run, "2", "step-10", "10"] in [row[:4] for row in cells(cli("ls"))]

    heading, first, second = cells(cli("ls", f"{run}/"))
    assert heading == ["NAME", "STEP", "SAVED", "RANKS", "SIZE", "STORED", "LABELS"]
    assert re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d \(\d+s ago\)", first.pop(2))
    assert first == [f"{run}/step-20", "20", "1", "3.3 KiB", "3.3 KiB", "loss=1.5"]
    assert second[-1] == "0 B"

    listed = cli.json("ls", run)
    assert [(c["step"], c["labels"], c["logical_bytes"]) for c in listed] == [
        (20, {"loss": "1.5"}, 3360),
        (10, {}, 3360),
    ]
    assert cli.json("ls", f"{run}/unknown") == []


def test_ls_takes_a_checkpoint_or_what_lies_above_runs(cli, store, run):
    for name in ("bert/a", "bert/b", "gpt/a"):
        store.save(f"{run}/{name}", {"step": 1})
    assert [row[0] for row in cells(cli("ls", run))] == ["RUN", f"{run}/bert", f"{run}/gpt"]
    assert [c["name"] for c in cli.json("ls", f"{run}/bert/latest")] == [f"{run}/bert/b"]
    assert "has no checkpoints" in cli("ls", f"{run}/be")


def test_ls_goes_on_past_one_page(cli, store, run):
    store.save(f"{run}/0", {})
    for number in range(1, 1002):
        store.copy(f"{run}/0", f"{run}/{number}")
    assert [c["name"] for c in cli.json("ls", run)] == [f"{run}/{n}" for n in range(1002)]


def test_a_tilde_that_the_shell_left_means_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    save_file(weights(), "w.safetensors")
    CommandLine("~/store")("import", "w.safetensors", "run/a")
    backup = [program("shardkeep-server"), "--data-dir=~/store", "backup", "copy"]
    subprocess.run(backup, check=True)
    assert names_in(tmp_path) == ["copy", "home", "w.safetensors"]


def test_a_directory_serves_as_the_server(tmp_path):
    cli, directory = CommandLine(str(tmp_path / "ckpts")), tmp_path / "ckpts"
    assert "no Shardkeep store here" in cli.error("ls", code=3)
    assert "complete -F" in cli("completion", "bash")
    assert not directory.exists()

    torch.save(weights(), tmp_path / "w.pt")
    cli("import", tmp_path / "w.pt", "run/a")
    with shardkeep.connect(directory) as store:
        assert_same_tensors(store.read("run/a"), weights())
        store.save("run/b", {"step": 1})
        assert cli.json("status")["checkpoints"] == 2
    cli("rm", "--run", "run")
    cli("gc", "--timeout=30s")
    assert cli.json("status")["pack_bytes"] == 0


def _save_sharded(address, name, mesh_shape, changes):
    state = sharded(weights() | changes, mesh_shape)
    seed = shardkeep.PerRank(torch.distributed.get_rank())
    shardkeep.connect(address).save(name, {"model": state, "step": 7, "seed": seed})


def test_inspect_shows_types_and_sharding(cli, server, ranks, run):
    ranks.run(4, _save_sharded, server.address, f"{run}/a", (2, 2), {})
    rows = cells(cli("inspect", f"{run}/latest"))
    assert ["Checkpoint", f"{run}/a"] in rows
    assert ["model.layers.0.w", "float32", "[7, 30]", "840 B", "2 x 2 grid"] in rows
    assert ["seed", "value", "2 B", "rank 3's"] in rows
    assert "model.layers.\n├─ 0.w " in cli.on_terminal("inspect", f"{run}/a")

    (entry,) = cli.json("inspect", f"{run}/a", "--keys", "*.2.*", "--shards")["entries"]
    assert (entry["key"], entry["shape"]) == ("model.layers.2.w", [7, 30])
    assert {"offsets": [4, 15], "sizes": [3, 15], "rank": 3} in entry["shards"]


def test_diff_sees_through_sharding(cli, server, ranks, run):
    changed = weights()["layers.1.w"]
    changed[6, 29] += 0.25
    ranks.run(4, _save_sharded, server.address, f"{run}/a", (2, 2), {})
    ranks.run(3, _save_sharded, server.address, f"{run}/b", (3,), {"layers.1.w": changed})
    assert cli("diff", f"{run}/a", f"{run}/b", "--keys", "*.[023].w").endswith(" 3 identical.\n")
    found = cli.json("diff", f"{run}/a", f"{run}/b", "--values", code=1)["differences"]
    assert [(d["key"], d["rank"], d["change"], d["max_difference"]) for d in found] == [
        ("model.layers.1.w", None, "changed", 0.25),
        ("seed", 3, "removed", None),
    ]


def test_diff_names_each_kind_of_change(cli, store, run):
    pairs = {
        "shape": (torch.ones(2, 3), torch.ones(3, 2)),
        "dtype": (torch.tensor([257.0]), torch.tensor([257.0]).bfloat16()),
        "nan": (torch.ones(1), torch.tensor([torch.nan])),
        "same nan": (torch.tensor([torch.nan]), torch.tensor([torch.nan])),
        "integer": (torch.tensor(2**62), torch.tensor(2**62 + 1)),
        "value": (1, 22),
    }
    store.save(f"{run}/a", {key: pair[0] for key, pair in pairs.items()} | {"old": 1})
    store.save(f"{run}/b", {key: pair[1] for key, pair in pairs.items()} | {"new": 1})
    assert cells(cli("diff", f"{run}/a", f"{run}/b", "--values", code=1))[1:-1] == [
        ["retyped", "dtype", "float32 [1] -> bfloat16 [1]", "1"],
        ["changed", "integer", "int64 []", "1"],
        ["changed", "nan", "float32 [1]", "nan"],
        ["added", "new", "value"],
        ["removed", "old", "value"],
        ["reshaped", "shape", "float32 [2, 3] -> float32 [3, 2]"],
        ["changed", "value", "value"],
    ]


def test_rm_deletes_all_or_after_a_typo_nothing(cli, store, run):
    names = [f"{run}/{i}" for i in range(3)]
    for name in names:
        store.save(name, weights())
    assert cli("rm", "--dry-run", *names).endswith("3 checkpoints (9.8 KiB). Nothing changed.\n")
    cli.error("rm", names[0], f"{run}/typo", code=3)
    cli.error("rm", f"{run}/latest")
    assert len(store.list(run)) == 3
    cli("rm", *names[:2])
    assert [checkpoint.name for checkpoint in store.list(run)] == names[2:]


def test_rm_deletes_a_run_only_when_told_to(cli, store, run):
    for name in ("a", "b", "below/a"):
        store.save(f"{run}/{name}", {"step": 1})
    assert "--run deletes a whole run" in cli.error("rm", run)
    store.pin(f"{run}/b")
    cli.error("rm", "--run", run, code=4)
    store.unpin(f"{run}/b")
    cli.error("rm", "--run", run, f"{run}/typo", code=3)
    assert len(cli.json("rm", "--run", f"{run}/")["deleted"]) == 2
    assert (len(store.list(run)), len(store.list(f"{run}/below"))) == (0, 1)


def test_users_text_cannot_drive_the_terminal(cli, store, run, tmp_path):
    text = "\x1b[2J\x9b\nforged"
    store.save(f"{run}/a", {text: 1, "w": torch.ones(1)}, labels={"note": text})
    store.save(f"{run}/b", {"w": torch.ones(1)})
    shown = [
        cli("ls", run),
        cli("inspect", f"{run}/a"),
        cli("diff", f"{run}/a", f"{run}/b", code=1),
        cli("export", f"{run}/a", tmp_path / "out.safetensors"),
        cli.error("inspect", text),
        cli.error("import", tmp_path / text, f"{run}/c", code=3),
        cli.error("ls", f"--{text}"),
    ]
    for output in shown:
        assert r"\x1b[2J\x9b\x0aforged" in output and "\x1b" not in output
    assert cli.json("ls", run)[0]["labels"] == {"note": text}


def test_failures_have_their_exit_codes(cli, own_server, run, tmp_path):
    assert "Examples:" in cli.error()
    assert "see 'shardkeep inspect --help'" in cli.error("inspect")
    assert "no command 'get'; choose from set, show" in cli.error("retention", "get", run)
    assert cli("help", "rm") == cli("rm", "--help")
    assert json.loads(cli.error("ls", "--tls", "--json", code=5))["error"]["code"] == "UNAVAILABLE"
    assert "such as 90s" in cli.error("ls", "--timeout", "soon")
    assert '"code":"NOT_FOUND"' in cli.error("inspect", f"{run}/a", "--json", code=3)

    save_file(weights(), tmp_path / "w.safetensors")
    cli("import", tmp_path / "w.safetensors", f"{run}/a")
    cli.error("import", tmp_path / "w.safetensors", f"{run}/a", code=4)
    cli("import", tmp_path / "w.safetensors", f"{run}/a", "--overwrite")

    own_server.kill()
    assert own_server.address in cli.error("ls", "--server", own_server.address, code=5)
    with open("/dev/full", "w") as full, cli.start("ls", stdout=full) as process:
        assert "cannot write" in process.stderr.read()
    assert process.returncode == 8


def test_progress_shows_only_on_a_terminal(cli, store, run, tmp_path):
    store.save(f"{run}/a", weights())
    assert cli.run("export", f"{run}/a", tmp_path / "a.safetensors")[1] == ""
    shown = cli.on_terminal("export", f"{run}/a", tmp_path / "b.safetensors")
    assert re.search(r"100%  3.3 KiB of 3.3 KiB.*\r\x1b\[KExported", shown)


@pytest.mark.parametrize("name", ["out.safetensors", "out.pt"])
def test_interrupted_export_leaves_nothing(own_server, tmp_path, name):
    shardkeep.connect(own_server.address).save("run/a", {"w": torch.zeros(2**26)})
    out = tmp_path / "out"
    with (
        contextlib.closing(Proxy(own_server)) as proxy,
        CommandLine(proxy.address).start("export", "run/a", out / name) as process,
    ):
        proxy.after_bytes("down", 8 << 20, lambda _: proxy.flowing.clear())
        wait_until(lambda: not proxy.faults and names_in(out), "it is held while it writes")
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=60) == 130
    assert names_in(out) == []


def commands(cli, *path):
    """The words that lead to each command."""
    listed = cli(*path, "--help").partition("Subcommands:")[2].partition("Examples:")[0]
    names = re.findall(r"^  (\w+)", listed, re.MULTILINE)
    return [found for name in names for found in commands(cli, *path, name)] or [path]


def test_help_has_examples_and_the_reference_has_every_option(cli):
    docs = Path(__file__).parents[3] / "docs"
    reference = (docs / "cli.md").read_text()
    paths = commands(cli)
    assert ("export",) in paths
    for path in [(), *paths]:
        shown = cli(*path, "--help")
        assert " ".join(["Examples:\n  shardkeep", *path]) in shown
        section = reference.partition(f"\n## {path[0] if path else 'Global options'}\n")[2]
        for option in set(re.findall(r"^  (--[a-z-]+)", shown, re.MULTILINE)):
            assert f"`{option}" in section.partition("\n## ")[0], (path, option)


def test_bash_completes_commands_options_and_names(cli, store, run):
    def complete(line):
        script = """source <(shardkeep completion bash)
            COMP_LINE=$1 COMP_POINT=${#1}; _shardkeep; printf '%s\\n' "${COMPREPLY[@]}" """
        path = f"{Path(program('shardkeep')).parent}{os.pathsep}{os.environ['PATH']}"
        command = ["bash", "-c", script, "bash", f"shardkeep {line}"]
        output = subprocess.check_output(command, env=cli.environment | {"PATH": path}, text=True)
        return output.splitlines()

    store.save(f"{run}/a $(b)", {"step": 1})
    assert complete("ins") == ["inspect"]
    assert complete("export a b --fo") == ["--format", "--force"]
    assert complete("export a b --format s") == ["safetensors"]
    assert complete(f"ls {run[:-1]}") == [run]
    assert complete(f"inspect {run[:-1]}") == [f"{run}/"]
    assert complete(f"--json inspect {run}/") == [rf"{run}/a\ \$\(b\)", f"{run}/latest"]
