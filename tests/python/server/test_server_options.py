"""Flags, the environment and the config file, and where the server agrees to listen."""

import re
import subprocess
from pathlib import Path

import pytest

from namespaces import own_network
from servers import program

SERVER = program("shardkeep-server")


@pytest.fixture
def serve(tmp_path):
    """Gives the log of a server that has started with just these flags, in a network of its own."""

    def log_of(*flags):
        command = [*own_network(), SERVER, *flags]
        with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
            log = ""
            for line in process.stderr:
                log += line
                if 'event="serving"' in line or '"event":"serving"' in line:
                    process.terminate()
        assert process.returncode == 0, log
        return log

    return log_of


def test_the_default_address_is_loopback(serve):
    assert 'address="127.0.0.1:7070"' in serve("--data-dir", "data")


@pytest.mark.parametrize("address", ["0.0.0.0:7070", "[::]:7070", "192.0.2.1:7070"])
def test_listening_beyond_loopback_needs_authentication(refusal, address):
    assert "or --insecure" in refusal(listen=address, under=own_network())


def test_insecure_or_tokens_allow_it_with_a_warning(serve, tmp_path):
    (tmp_path / "tokens").touch()
    for flags in ["--insecure"], ["--token-file", "tokens"]:
        log = serve("--data-dir", "data", "--listen", "0.0.0.0:7070", *flags)
        assert 'level="warning" event="traffic is not encrypted"' in log


@pytest.mark.parametrize("value", ["0", "false", "no", "off"])
def test_insecure_set_to_false_is_off(refusal, tmp_path, monkeypatch, value):
    where = {"listen": "0.0.0.0:7070", "under": own_network()}
    (tmp_path / "conf").write_text(f"insecure = {value}")
    assert "or --insecure" in refusal("--config", tmp_path / "conf", **where)
    (tmp_path / "conf").write_text("insecure = true")
    monkeypatch.setenv("SHARDKEEP_INSECURE", value)
    assert "or --insecure" in refusal("--config", tmp_path / "conf", **where)


def test_a_flag_wins_over_its_variable_and_that_over_the_file(serve, tmp_path, monkeypatch):
    (tmp_path / "conf").write_text("data-dir = file\nlisten = 127.0.0.1:1\nlog-json = true\n")
    monkeypatch.setenv("SHARDKEEP_CONFIG", "conf")
    assert '"address":"127.0.0.1:1","data":"file"' in serve()
    monkeypatch.setenv("SHARDKEEP_DATA_DIR", "variable")
    assert '"address":"127.0.0.1:1","data":"variable"' in serve()
    assert '"address":"127.0.0.1:1","data":"flag"' in serve("--data-dir", "flag")


@pytest.mark.parametrize(
    ("text", "directory"),
    [
        ("\ufeff# Shardkeep\r\n\r\ndata-dir = a\r\n", "a"),
        ("# Shardkeep\rdata-dir = a\r", "a"),
        ("# Pasted\u00a0text\ndata-dir = a\t# and\u00a0more", "a"),
        ("\tDATA_DIR=my data, too  # where", "my data, too"),
        ("data-dir = run#1", "run#1"),
        ('data-dir = "a #b" # where', "a #b"),
        ("data-dir = '[a]b'\nmax-streams = 4", "[a]b"),
        ("data-dir = [a]b\nmax-streams = 4", "[a]b"),
    ],
)
def test_a_config_file_as_people_type_it_means_what_it_says(serve, tmp_path, text, directory):
    (tmp_path / "conf").write_bytes(text.encode())
    serve("--config", "conf")
    assert (tmp_path / directory / "log").is_dir()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b"\ntoken-fil = x", "line 2: there is no setting 'token-fil'"),
        (b"config = other", "no setting 'config'"),
        (b"version = 1", "no setting 'version'"),
        (b"token-file: x", "line 1: expected flag = value"),
        (b"[access]", "expected flag = value"),
        (b"token-file = # later", "token-file has no value"),
        (b"token-file = 'x", "quotes do not match"),
        (b"cache-mib = 1\ncache_mib = 2", "line 2: cache-mib is set twice"),
        (b"cache-mib = 1,5", "cache-mib"),
        (b"lease-seconds = 5m", "lease-seconds"),
        (b"lease-seconds = nan", "must be from 0.01"),
        (b"max-streams = 2000", "at most 1024"),
        (b"insecure = perhaps", "insecure"),
        (b"log-level = loud", "loud"),
        ("cache-mib = 1".encode("utf-16"), "not UTF-8"),
        ("#\r\ndata-dir =\u00a0a".encode(), "line 2: it has a no-break space"),
    ],
)
def test_a_bad_config_file_is_refused_with_the_cause(refusal, tmp_path, text, words):
    (tmp_path / "conf").write_bytes(text)
    assert words in refusal("--config", tmp_path / "conf", code=2)


def test_what_cannot_be_used_is_named(refusal, server, tmp_path):
    assert "--token-file: it is empty" in refusal("--token-file", "", code=2)
    assert "absent': No such file" in refusal("--config", tmp_path / "absent", code=2)
    assert "absent': No such file" in refusal("--token-file", tmp_path / "absent")
    assert "give HOST:PORT" in refusal(listen="7070", under=own_network())
    assert f"{server.address}': it is in use" in refusal(listen=server.address)
    for address in "9090", "127.0.0.1:1,9090", "127.0.0.1:x":
        assert "cannot serve metrics" in refusal("--metrics-listen", address, under=own_network())


def test_the_guide_lists_every_flag():
    guide = (Path(__file__).parents[3] / "docs/operations.md").read_text()
    flags = set(re.findall(r"^  (--[a-z-]+)", subprocess.getoutput(f"{SERVER} --help"), re.M))
    assert set(re.findall(r"^\| `(--[a-z-]+)", guide, re.M)) == flags - {"--version"}
