"""Who may use the gateway, where it may listen, and what it refuses."""

import socket
import ssl
import subprocess
import sys
import urllib.request

import pytest
import torch

import shardkeep
from certificates import serving
from gateways import Gateway
from namespaces import beside, own_network
from servers import program
from token_files import line

FILE = "/llama/resolve/main/model.safetensors"


@pytest.fixture
def guarded(start_server, tmp_path):
    """A server that asks for tokens, and a gateway whose own environment has the strongest."""
    grants = {"root": "admin *", "reader": "read llama", "other": "read vision"}
    (tokens := tmp_path / "tokens").write_text("".join(line(*it) for it in grants.items()))
    server = start_server("--token-file", tokens)
    store = shardkeep.connect(server.address, token="root")
    store.save("llama/a", {"w": torch.ones(3)}, files={"page.html": b"<script>1</script>"})
    with Gateway(server.address, env={"SHARDKEEP_TOKEN": "root"}) as gateway:
        yield gateway


def test_every_route_uses_the_callers_token_even_for_what_is_cached(guarded):
    exact = guarded.request(FILE, token="reader", follow=False).headers["Location"]
    version = guarded.request("/-/api/runs", token="reader").json()[0]["latest"]["version"]
    paths = [FILE, exact, "/api/models/llama", "/api/models/llama/tree/main"]
    paths += [
        f"/-/api/{it}?name=llama/a&version={version}&key=w&before=llama/a&after=llama/a"
        for it in ("run", "checkpoint", "shards", "stats", "diff", "files")
    ]
    expected = {"reader": 200, None: 401, "guess": 401, "two words": 401, "other": 403}
    for path in paths:
        for method in "GET", "HEAD":
            statuses = {it: guarded.request(path, method, it).status for it in expected}
            assert statuses == expected, path
    assert guarded.request("/-/api/runs", token="other").json() == []


def test_only_a_download_takes_the_token_from_a_cookie(guarded):
    assert guarded.request(FILE, Cookie="shardkeep_token=reader").status == 200
    assert guarded.request("/-/api/runs", Cookie="shardkeep_token=reader").status == 401


def test_an_attached_page_is_a_download(guarded):
    headers = guarded.request("/llama/resolve/main/page.html", token="reader").headers
    assert headers["Content-Type"] == "application/octet-stream"
    assert headers["Content-Disposition"] == "attachment; filename*=UTF-8''page.html"
    assert headers["X-Content-Type-Options"] == "nosniff"
    assert "default-src 'none'" in headers["Content-Security-Policy"]


def test_names_stay_text_in_headers_and_paths(gateway, store, run, name):
    store.save(name, {}, files={'a"; b.html': b"1", "c\r\nX-Evil: 1": b"2", "../up": b"3"})
    quoted = gateway.request(f"/{run}/resolve/main/a%22;%20b.html")
    assert quoted.headers["Content-Disposition"].endswith("UTF-8''a%22%3B%20b.html")
    assert len(gateway.request(f"/api/models/{run}").json()["siblings"]) == 1
    for path in "c%0D%0AX-Evil:%201", "%00%FF", "../up", "..%2Fup":
        reply = gateway.request(f"/{run}/resolve/main/{path}")
        assert reply.status == 404 and "X-Evil" not in reply.headers
    assert gateway.request("/%FF%00/resolve/main/a").status == 400
    assert gateway.request("/-/page/..%2Fgateway.cc").status == 404


def test_it_answers_only_to_addresses_and_names_that_it_was_given(server):
    def statuses(gateway, *hosts):
        return {gateway.request("/-/api/runs", Host=it).status for it in hosts}

    with Gateway(server.address, "--allow-host", "ckpt.internal") as gateway:
        assert statuses(gateway, "localhost:1", "10.0.0.7", "[::1]:80", "CKPT.internal") == {200}
        assert statuses(gateway, "evil.test", "127.0.0.1.evil.test", "localhost.x:80", "") == {421}
        assert "--allow-host" in gateway.request("/", Host="evil.test").json()["error"]
    with Gateway(server.address, "--allow-host", "*") as gateway:
        assert statuses(gateway, "evil.test") == {200}


def test_another_sites_page_can_only_link_to_it(gateway):
    link = {"Sec_Fetch_Site": "cross-site", "Sec_Fetch_Dest": "document"}
    assert gateway.request("/", **link).status == 200
    assert gateway.request("/-/api/runs", **link).status == 403
    assert gateway.request(FILE, Sec_Fetch_Site="same-site", Sec_Fetch_Dest="image").status == 403


HOST = b" HTTP/1.1\r\nHost: localhost\r\n"


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"POST /" + HOST + b"Content-Length: 99999999999\r\n\r\n", 405),
        (b"DELETE /api/models/a" + HOST + b"\r\n", 405),
        (b"GET /" + HOST + b"Content-Length: 99999999999\r\n\r\n", 413),
        (b"GET /" + HOST + b"Transfer-Encoding: chunked\r\n\r\n", 413),
        (b"GET /" + b"a" * 65536, 414),
        (b"GET /" + HOST + b"Long: " + b"a" * 65536, 431),
        (b"GET /" + HOST + b"A: b\r\n" * 5000, 431),
        (b"GET /" + HOST + b"no colon\r\n\r\n", None),
        (b"GET / HTTP/9.9\r\n\r\n", 505),
        (b"\x16\x03\x01\x00\xff\r\n\r\n", None),
    ],
    ids=range(10),
)
def test_a_bad_request_is_refused_without_waiting_for_its_end(gateway, sent, status):
    with socket.create_connection(("127.0.0.1", gateway.port), timeout=30) as connection:
        connection.sendall(sent)
        answer = connection.recv(12)
    # Releases of the HTTP library differ on whether they answer what is not HTTP.
    assert answer in ([b"HTTP/1.1 %d" % status] if status else [b"", b"HTTP/1.1 400"])
    assert gateway.request("/-/health").status == 200


def test_it_serves_https_from_a_server_with_tls(start_server, pki):
    server = start_server(*serving(pki))
    shardkeep.connect(server.address, ca_cert=pki / "ca.pem").save("llama/a", {"w": torch.ones(3)})
    with Gateway(server.address, "--ca-cert", pki / "ca.pem", *serving(pki)) as gateway:
        trust = ssl.create_default_context(cafile=pki / "ca.pem")
        with urllib.request.urlopen(gateway.url + FILE, context=trust) as reply:
            assert reply.url.startswith("https:")
            assert reply.read().endswith(torch.ones(3).numpy().tobytes())


def test_bad_options_are_named(cli, gateway, pki):
    def refusal(*flags):
        return cli.error("web", "--listen", "127.0.0.1:0", *flags)

    assert "both --tls-cert and --tls-key" in refusal("--tls-cert", pki / "server.pem")
    assert "its key" in refusal("--tls-cert", pki / "server.pem", "--tls-key", pki / "client.key")
    assert "name alone" in refusal("--allow-host", "https://ckpt.internal")
    assert "HOST:PORT" in cli.error("web", "--listen", "7080")
    assert "in use" in cli.error("web", "--listen", f"127.0.0.1:{gateway.port}")


def test_beyond_loopback_it_needs_a_server_that_asks_for_tokens(start_server, tmp_path, capfd):
    server = start_server(under=own_network())
    inside, wide = beside(server.process, "--net"), "0.0.0.0:7080"

    def status():
        script = "import http.client as h; c = h.HTTPConnection('127.0.0.1', 7080); "
        script += "c.request('GET', '/-/api/runs'); print(c.getresponse().status)"
        return int(subprocess.check_output([*inside, sys.executable, "-c", script]))

    command = [*inside, program("shardkeep"), "web", server.address, "--listen", wide]
    refused = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert refused.returncode == 2 and "--insecure" in refused.stderr
    with Gateway(server.address, "--insecure", listen=wide, under=inside):
        assert status() == 200
    assert "traffic is not encrypted" in capfd.readouterr().err

    # A server that was down at the start is asked when it is up.
    (tmp_path / "tokens").touch()
    with Gateway("127.0.0.1:7071", listen=wide, under=inside):
        for flags, expected in ((), 403), (("--token-file", tmp_path / "tokens"), 401):
            late = start_server(*flags, name="late", listen="127.0.0.1:7071", under=inside)
            assert status() == expected
            late.stop()
