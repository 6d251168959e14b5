"""Each source of the keys that requests to the bucket are signed with."""

import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timezone
from urllib.parse import parse_qsl

import pytest

import shardkeep
from s3_proxy import Reply, Service, error
from seaweed import ACCESS_KEY, KEYS, SECRET_KEY, authorization, environment
from servers import wait_until

PAIR = f"aws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}\n"
WRONG_PAIR = "aws_access_key_id = wrong\naws_secret_access_key = hush-hush\n"
ROLE = "arn:aws:iam::123456789012:role/team/check+points"


class Sts(Service):
    """Issues temporary keys, and has the proxy admit only requests that are signed with one."""

    def __init__(self, proxy):
        self.life_seconds = 3600
        self.lives_by_token = {}
        self.refusal = None
        self.answering = threading.Event()
        self.answering.set()
        self.asked = []
        self.used = []
        self._issued = {}
        self._proxy = proxy
        proxy.usual = self._admit
        super().__init__()

    def issue(self, token=None):
        number = len(self._issued)
        keys = f"ASIA{number}", f"secret/{number}+", f"session/{number}+=="
        expiry = int(time.time()) + self.lives_by_token.get(token, self.life_seconds)
        self._issued[keys[0]] = (*keys, expiry)
        return *keys, expiry

    def answer(self, request):
        self.asked.append(form := dict(parse_qsl(request.body.decode())))
        self.answering.wait(120)
        if self.refusal:
            return self.refusal
        key, secret, session, expiry = self.issue(form["WebIdentityToken"])
        text = f"""<AssumeRoleWithWebIdentityResponse
            xmlns="https://sts.amazonaws.com/doc/2011-06-15/">
          <AssumeRoleWithWebIdentityResult><Credentials>
            <SessionToken>{session}</SessionToken>
            <SecretAccessKey>{secret}</SecretAccessKey>
            <Expiration>{datetime.fromtimestamp(expiry, timezone.utc):%FT%TZ}</Expiration>
            <AccessKeyId>{key}</AccessKeyId>
          </Credentials></AssumeRoleWithWebIdentityResult>
        </AssumeRoleWithWebIdentityResponse>"""
        return Reply(200, text.encode())

    def _admit(self, request):
        given = request.headers["authorization"]
        key, region, names = re.search(r"=(.+?)/\d+/(.+?)/.*SignedHeaders=(.+?),", given).groups()
        if key not in self._issued:
            return error(403, "InvalidAccessKeyId")
        _, secret, session, expiry = self._issued[key]
        signed = {name: request.headers.get(name, "") for name in names.split(";")}
        if given != authorization(request.method, request.target, signed, key, secret, region):
            return error(403, "SignatureDoesNotMatch")
        if signed.get("x-amz-security-token") != session or time.time() > expiry:
            return error(400, "ExpiredToken")
        self.used.append((key, region))
        return self._proxy.forward_changed(request, without="x-amz-security-token")


@pytest.fixture
def sts(s3_proxy):
    with Sts(s3_proxy) as sts:
        yield sts


@pytest.fixture
def web_identity(sts, tmp_path):
    (tmp_path / "token").write_text("first.jwt+/=\n")
    return {
        "AWS_WEB_IDENTITY_TOKEN_FILE": tmp_path / "token",
        "AWS_ROLE_ARN": ROLE,
        "AWS_ENDPOINT_URL_STS": sts.endpoint,
    }


def assert_works(server):
    store = shardkeep.connect(server.address, timeout=20)
    store.save("run/a", state := {"time": time.time()}, overwrite=True)
    assert store.read("run/a") == state


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        (KEYS | {"AWS_SECRET_ACCESS_KEY": "hush-hush"}, "SignatureDoesNotMatch"),
        (KEYS | {"AWS_ACCESS_KEY_ID": "unknown"}, "InvalidAccessKeyId"),
        ({"AWS_ACCESS_KEY_ID": ACCESS_KEY}, "AWS_SECRET_ACCESS_KEY"),
        ({"AWS_SHARED_CREDENTIALS_FILE": "absent"}, "AWS_ACCESS_KEY_ID"),
    ],
    ids=["wrong secret", "wrong key", "half", "none"],
)
def test_wrong_keys_are_refused_with_the_cause(refusal, bucket, variables, words):
    said = refusal(*bucket.flags(), env=environment(variables))
    assert words in said
    assert "hush-hush" not in said and SECRET_KEY not in said


def test_the_variables_come_first_and_carry_a_session_and_a_region(
    start_on_bucket, s3_proxy, sts, web_identity
):
    key, secret, session, _ = sts.issue()
    variables = {"AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": secret}
    variables |= {"AWS_SESSION_TOKEN": session, "AWS_REGION": "eu-north-1", **web_identity}
    assert_works(start_on_bucket(via=s3_proxy, env=environment(variables)))
    assert (set(sts.used), sts.asked) == ({(key, "eu-north-1")}, [])


@pytest.mark.parametrize(
    ("text", "profile"),
    [
        (f"[default]\n{PAIR}", None),
        (f"\ufeff[default]\n{PAIR}".replace("\n", "\r\n"), None),
        (
            f"# Ours\n\n[default] ; main\n;\u00a0\n{PAIR.replace(' = ', '=')}#{WRONG_PAIR[:25]}",
            None,
        ),
        (f"[default]\n{PAIR.replace('aws_access_key_id', 'AWS_ACCESS_KEY_ID')}".rstrip(), None),
        (f"[default]\n{WRONG_PAIR}[team]\nregion = x\n{PAIR}[team-2]\n{WRONG_PAIR}", "team"),
    ],
    ids=["plain", "Windows", "comments", "typed", "profiles"],
)
def test_a_shared_file_as_people_save_it_gives_the_keys(start_on_bucket, tmp_path, text, profile):
    (tmp_path / "credentials").write_bytes(text.encode())
    variables = {"AWS_SHARED_CREDENTIALS_FILE": tmp_path / "credentials"}
    variables |= {"AWS_PROFILE": profile} if profile else {}
    assert_works(start_on_bucket(env=environment(variables)))


def test_the_shared_file_is_looked_for_at_home(start_on_bucket, tmp_path):
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/credentials").write_text(f"[default]\n{PAIR}")
    variables = environment({"HOME": tmp_path})
    del variables["AWS_SHARED_CREDENTIALS_FILE"]
    assert_works(start_on_bucket(env=variables))


def test_a_missing_profile_is_named_and_no_other_is_used(refusal, bucket, tmp_path):
    (tmp_path / "credentials").write_text(f"[default]\n{PAIR}")
    variables = {"AWS_SHARED_CREDENTIALS_FILE": tmp_path / "credentials", "AWS_PROFILE": "taem"}
    assert "taem" in refusal(*bucket.flags(), env=environment(variables))


@pytest.mark.parametrize(
    "pasted",
    ["aws_session_token\u00a0= x\n", f"\u00a0[other]\n{WRONG_PAIR}"],
    ids=["name", "header"],
)
def test_a_no_break_space_in_the_shared_file_is_named(refusal, bucket, tmp_path, pasted):
    (tmp_path / "credentials").write_bytes(f"[default]\n{PAIR}{pasted}".encode())
    variables = {"AWS_SHARED_CREDENTIALS_FILE": tmp_path / "credentials"}
    assert "no-break space" in refusal(*bucket.flags(), env=environment(variables))


@pytest.mark.slow
def test_keys_rotated_in_the_shared_file_are_picked_up(start_on_bucket, s3_proxy, sts, tmp_path):
    def rotate():
        key, secret, session, _ = sts.issue()
        lines = f"aws_access_key_id={key}\naws_secret_access_key={secret}\n"
        (tmp_path / "credentials").write_text(f"[default]\n{lines}aws_session_token={session}\n")
        return key

    rotate()
    variables = {"AWS_SHARED_CREDENTIALS_FILE": tmp_path / "credentials"}
    server = start_on_bucket(via=s3_proxy, env=environment(variables))
    key = rotate()
    wait_until(lambda: assert_works(server) or sts.used[-1][0] == key, "it uses the new key")


def test_a_web_identity_is_renewed_with_the_newest_token(
    start_on_bucket, s3_proxy, sts, web_identity, tmp_path
):
    sts.lives_by_token["first.jwt+/="] = 10
    variables = web_identity | {"AWS_ROLE_SESSION_NAME": "catalog-0"}
    server = start_on_bucket(via=s3_proxy, env=environment(variables))
    assert sts.asked[0] == {
        "Action": "AssumeRoleWithWebIdentity",
        "Version": "2011-06-15",
        "RoleArn": ROLE,
        "RoleSessionName": "catalog-0",
        "WebIdentityToken": "first.jwt+/=",
    }
    (tmp_path / "token").write_text("second.jwt")

    def renewed():
        assert_works(server)
        return sts.asked[-1]["WebIdentityToken"] == "second.jwt"

    wait_until(renewed, "it asks again")
    asked = len(sts.asked)
    assert_works(server)
    assert (len(sts.asked), sts.used[-1][0]) == (asked, f"ASIA{asked - 1}")
    assert ".jwt" not in server.log.read_text()


@pytest.mark.slow
def test_a_stalled_renewal_holds_up_no_other_request_while_the_keys_are_good(
    start_on_bucket, s3_proxy, sts, web_identity
):
    sts.life_seconds = 24
    server = start_on_bucket(via=s3_proxy, env=environment(web_identity))
    store = shardkeep.connect(server.address, timeout=60)
    store.save("run/a", {"step": 1})
    sts.answering.clear()
    with ThreadPoolExecutor() as pool:
        try:
            pool.submit(wait_until, lambda: store.verify() and sts.asked[1:], "it renews")
            wait_until(lambda: sts.asked[1:], "one request waits for new keys")
            sts.used.clear()
            assert shardkeep.connect(server.address, timeout=5).verify().damage == []
            assert {key for key, _ in sts.used} == {"ASIA0"}
        finally:
            sts.answering.set()


def test_a_refused_web_identity_is_reported(refusal, bucket, s3_proxy, sts, web_identity):
    text = "<ErrorResponse><Error><Code>InvalidIdentityToken</Code></Error></ErrorResponse>"
    sts.refusal = Reply(400, text.encode())
    flags = *bucket.flags(s3_proxy.endpoint), "--s3-retry-seconds", "0.1"
    said = refusal(*flags, env=environment(web_identity))
    assert "InvalidIdentityToken" in said and ".jwt" not in said
    assert s3_proxy.requests == []
