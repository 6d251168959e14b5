"""TLS and mutual TLS, between the real client and the real server."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import shardkeep
from certificates import identity, serving
from servers import program

pytestmark = pytest.mark.usefixtures("either_channel")


def assert_round_trip(store):
    weight = torch.randn(3, 1 << 20)
    store.save("run/a", {"w": weight})
    assert torch.equal(store.read("run/a")["w"], weight)


def assert_turned_away(server, *each_credentials):
    def attempt(credentials):
        with pytest.raises(shardkeep.UnavailableError, match=server.address):
            shardkeep.connect(server.address, **credentials)

    with ThreadPoolExecutor() as pool:
        list(pool.map(attempt, each_credentials))


def test_tls_serves_only_clients_that_speak_it_and_trust_the_authority(start_server, pki):
    server = start_server(*serving(pki))
    assert_round_trip(shardkeep.connect(server.address, ca_cert=pki / "ca.pem"))
    assert_turned_away(server, {}, {"tls": True}, {"ca_cert": pki / "other-ca.pem"})


def test_a_client_refuses_a_certificate_for_another_host(start_server, pki):
    assert_turned_away(start_server(*serving(pki, "misnamed")), {"ca_cert": pki / "ca.pem"})


def test_a_client_certificate_alone_gives_every_right(start_server, pki):
    server = start_server(*serving(pki), "--tls-client-ca", pki / "ca.pem")
    store = shardkeep.connect(server.address, ca_cert=pki / "ca.pem", **identity(pki, "client"))
    assert_round_trip(store)
    assert store.gc().deleted_packs == 0
    trusting = {"ca_cert": pki / "ca.pem"}
    assert_turned_away(server, trusting, {**trusting, **identity(pki, "stranger")})


def test_with_a_token_file_a_client_certificate_is_not_enough(start_server, pki, tmp_path):
    flags = "--token-file", tmp_path / "tokens"
    token = subprocess.check_output(
        [program("shardkeep-server"), "token", *flags, "a", "write", "*"]
    )
    server = start_server(*serving(pki), "--tls-client-ca", pki / "ca.pem", *flags)
    credentials = {"ca_cert": pki / "ca.pem", **identity(pki, "client")}
    with pytest.raises(shardkeep.PermissionDeniedError):
        shardkeep.connect(server.address, **credentials)
    assert_round_trip(shardkeep.connect(server.address, token=token.decode(), **credentials))


def test_pem_files_saved_on_windows_work(start_server, pki, tmp_path):
    for name in "server.pem", "server.key", "ca.pem":
        (tmp_path / name).write_text((pki / name).read_text(), "utf-8-sig", newline="\r\n")
    server = start_server(*serving(tmp_path))
    assert shardkeep.connect(server.address, ca_cert=tmp_path / "ca.pem").runs() == []


def test_bad_tls_files_are_refused_with_the_cause(refusal, pki):
    certificate = "--tls-cert", pki / "server.pem"
    assert "both --tls-cert and --tls-key" in refusal(*certificate)
    assert "both --tls-cert and --tls-key" in refusal("--tls-client-ca", pki / "ca.pem")
    assert "absent': No such file" in refusal(*certificate, "--tls-key", pki / "absent")
    assert "not a PEM file" in refusal(*certificate, "--tls-key", "/dev/null")
    assert "key is not the certificate's" in refusal(*certificate, "--tls-key", pki / "client.key")
