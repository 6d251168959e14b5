"""The system's certificate authorities are found wherever its distribution keeps them."""

import subprocess
import sys

import pytest

from certificates import server_context, serving
from namespaces import unshare
from observations import WATCHED, scrape
from s3_proxy import S3Proxy
from seaweed import environment
from servers import program

pytestmark = pytest.mark.parametrize(
    "place",
    [
        "/etc/ssl/certs/ca-certificates.crt",
        "/etc/pki/tls/certs/ca-bundle.crt",
        "/etc/ssl/ca-bundle.pem",
    ],
    ids=["Debian", "Red Hat", "SUSE"],
)


def run_trusting(authority, place, *command):
    """On a system that has nothing in /etc but that authority."""
    under = unshare("--mount", f"mount -t tmpfs none /etc; install -D {authority} {place}")
    variables = {name: it for name, it in environment().items() if "SSL" not in name}
    return subprocess.run([*under, *command], env=variables, capture_output=True, text=True)


def test_a_client_trusts_them_on_both_channels(start_server, pki, place):
    server = start_server(*serving(pki), *WATCHED)
    save = f"""
import numpy, shardkeep
shardkeep.connect("{server.address}", tls=True).save("run/a", dict(w=numpy.arange(1 << 20)))
"""
    ended = run_trusting(pki / "ca.pem", place, sys.executable, "-c", save)
    assert ended.returncode == 0, ended.stderr
    assert scrape(server)["direct_calls_total"] > 0


def test_a_server_trusts_them_and_no_other_for_its_bucket(bucket, pki, place, tmp_path):
    with S3Proxy(bucket.store, server_context(pki)) as proxy:
        check = program("shardkeep-server"), "check", "--data-dir", tmp_path
        check += "--s3-retry-seconds", "0.1", *bucket.flags(proxy.endpoint)
        assert "certificate" in run_trusting(pki / "other-ca.pem", place, *check).stderr
        assert proxy.requests == []
        ended = run_trusting(pki / "ca.pem", place, *check)
        assert ended.returncode == 0, ended.stderr
