"""Endpoints, addressing, credentials and dialects, against a mock that checks every signature."""

import json
import shlex
import subprocess
import sys
import time

import pytest
import torch

import shardkeep
from clouds import NAME, Cloud, Machine
from s3_proxy import Reply, Service
from seaweed import ACCESS_KEY, KEYS, SECRET_KEY, environment
from servers import wait_until

PAIR = f"aws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}\n"
NOWHERE = "http://127.0.0.1:1"
QUICKLY = "--s3-retry-seconds", "0"


@pytest.fixture
def cloud():
    with Cloud() as cloud:
        yield cloud


@pytest.fixture
def google():
    with Cloud(google=True) as cloud:
        yield cloud


@pytest.fixture
def configured(tmp_path):
    """The environment of a user whose ~/.aws/config has some text."""

    def write(text, **variables):
        (tmp_path / "config").write_bytes(text.encode())
        return environment({"AWS_CONFIG_FILE": tmp_path / "config"} | variables)

    return write


def assert_works(server):
    store = shardkeep.connect(server.address, timeout=20)
    store.save("run/a", state := {"time": time.time()}, overwrite=True)
    assert store.read("run/a") == state


@pytest.mark.parametrize("prefix", ["team=ml/runs", "a b+c/é%41&<x>?#*", "../x//./y"])
@pytest.mark.parametrize("kind", ["cloud", "google"])
def test_a_store_under_any_prefix_is_rebuilt_and_emptied(start_server, request, kind, prefix):
    cloud = request.getfixturevalue(kind)
    flags = "--object-store", cloud.url.replace("store", prefix), *cloud.flags[2:]
    state = {"w": torch.rand(1 << 20)}
    first = start_server(*flags, env=environment())
    shardkeep.connect(first.address).save("run/a", state)
    first.kill()
    assert f"{prefix}/probe" in cloud.objects

    second = start_server(*flags, "--lease-seconds", "0.01", name="second", env=environment())
    store = shardkeep.connect(second.address)
    assert torch.equal(store.read("run/a")["w"], state["w"])
    store.delete("run/a")
    wait_until(lambda: store.gc() and "/packs/" not in str([*cloud.objects]), "the packs are gone")


def test_a_real_bucket_takes_a_prefix_that_needs_escaping(start_server, bucket):
    flags = "--object-store", f"{bucket.url}/team=ml/a b+é", *bucket.flags()[2:]
    assert_works(first := start_server(*flags, env=environment()))
    first.kill()
    second = start_server(*flags, name="second", env=environment())
    assert shardkeep.connect(second.address).runs() == ["run"]
    assert "team=ml/a b+é/probe" in bucket.sizes()


def test_a_log_of_2500_records_is_listed_whole(start_server, cloud):
    first = start_server(*cloud.flags, env=environment())
    store = shardkeep.connect(first.address)
    store.save("run/a", {"step": 1})
    cloud.may_delete = False  # So that no snapshot lets the log be trimmed.
    for number in range(2500):
        store.label("run/a", {"number": number})
    first.kill()
    assert sum("/log/" in it for it in cloud.objects) > 2500

    cloud.requests.clear()
    cloud.objects = {key: it for key, it in cloud.objects.items() if "/snapshots/" not in key}
    second = start_server(*cloud.flags, name="second", env=environment())
    assert shardkeep.connect(second.address).info("run/a").labels == {"number": "2499"}
    asked = " ".join(it.target for it in cloud.requests)
    assert "start-after=" in asked and "continuation-token=%2B" in asked


@pytest.mark.parametrize(
    ("config", "variables"),
    [
        ("[default]\nendpoint_url = {wrong}", {"AWS_ENDPOINT_URL": "{right}"}),
        ("", {"AWS_ENDPOINT_URL_S3": "{right}/", "AWS_ENDPOINT_URL": "{wrong}"}),
        ("\ufeff[default] ; ours\r\n  endpoint_url={right} # near\r\n", {}),
        (
            "[default]\nendpoint_url = {wrong}\n[profile  r2]\nendpoint_url = {wrong}\n"
            "services = own\n[services own]\nsts =\n  endpoint_url = {wrong}\n"
            "s3 =\n\tendpoint_url = {right}\n",
            {"AWS_PROFILE": "r2"},
        ),
        ("[profile 'My Mac']\nendpoint_url: {right}", {"AWS_DEFAULT_PROFILE": "My Mac"}),
    ],
    ids=["general", "s3's own", "profile", "services", "quotes and a colon"],
)
def test_the_endpoint_comes_from_where_aws_tools_take_it(
    start_server, cloud, configured, config, variables
):
    def filled(text):
        return text.format(right=cloud.endpoint, wrong=NOWHERE)

    env = configured(filled(config), **KEYS, **{k: filled(v) for k, v in variables.items()})
    # If the setting were missed, the request would end at this proxy and not at AWS.
    env |= {"https_proxy": NOWHERE, "no_proxy": "127.0.0.1"}
    assert_works(start_server(*cloud.flags[:2], *QUICKLY, env=env))


def test_a_bucket_in_another_region_is_named_and_a_profile_gives_that(
    refusal, start_server, cloud, configured
):
    cloud.region = "eu-west-3"
    assert "give --s3-region eu-west-3" in refusal(*cloud.flags, env=environment())
    text = f"[profile team]\ns3 =\n  region = wrong\nregion = eu-west-3\n{PAIR}"
    assert_works(start_server(*cloud.flags, env=configured(text, AWS_PROFILE="team")))


def test_a_service_that_needs_virtual_hosts_gets_them(refusal, start_server, cloud, configured):
    cloud.only_virtual = True
    flags = *cloud.flags[:3], cloud.endpoint.replace("127.0.0.1", "localhost")
    assert "give --s3-addressing virtual" in refusal(*flags, env=environment())
    assert_works(start_server(*flags, "--s3-addressing", "virtual", env=environment()))
    env = configured("[default]\ns3 =\n  addressing_style = virtual\n", **KEYS)
    assert_works(start_server(*flags, name="second", env=env))


class Tunnel(Service):
    """A proxy that notes where it is asked to connect, and connects nowhere."""

    def __init__(self):
        self.hosts = set()
        super().__init__()

    def answer(self, request):
        self.hosts.add(request.target.removesuffix(":443"))
        return Reply(403)


@pytest.mark.parametrize(
    ("flags", "host"),
    [
        (["s3://b", "--s3-region", "cn-north-1"], "b.s3.cn-north-1.amazonaws.com.cn"),
        (["s3://b.c", "--s3-region", "eu-west-1"], "s3.eu-west-1.amazonaws.com"),
        (["s3://b", "--s3-addressing", "path"], "s3.us-east-1.amazonaws.com"),
        (["s3://b", "--s3-region", "eusc-de-east-1"], "b.s3.eusc-de-east-1.amazonaws.eu"),
        (["gs://b"], "storage.googleapis.com"),
        (["s3://web", "--s3-region", "cn-northwest-1"], "sts.cn-northwest-1.amazonaws.com.cn"),
    ],
)
def test_each_cloud_has_its_own_hosts(refusal, flags, host):
    identity = {"AWS_WEB_IDENTITY_TOKEN_FILE": "/dev/null", "AWS_ROLE_ARN": "role"}
    with Tunnel() as tunnel:
        env = environment(identity if host.startswith("sts") else KEYS)
        env |= {"https_proxy": tunnel.endpoint, "no_proxy": "", "NO_PROXY": ""}
        refusal("--object-store", *flags, *QUICKLY, env=env)
    assert tunnel.hosts == {host}


def sources(machine, tmp_path):
    """For each source, its variables. Those of later sources are wrong on purpose."""
    (tmp_path / "token").write_text("first\n")
    script = (
        "import json, urllib.request as u; "
        f"r = u.Request('{machine.endpoint}/v1/credentials', None, {{'Authorization': 'first'}}); "
        "k = json.load(u.build_opener(u.ProxyHandler({})).open(r)); "
        "print(json.dumps(k | {'Version': 1, 'SessionToken': k['Token']}))"
    )
    command = shlex.join([sys.executable, "-Ic", script])
    (tmp_path / "config").write_text(f"[default]\ncredential_process = {command}\n")
    agent = f"{machine.endpoint}/v1/credentials"
    return {
        "process": {
            "AWS_CONFIG_FILE": tmp_path / "config",
            "AWS_CONTAINER_CREDENTIALS_FULL_URI": NOWHERE,
        },
        "pod": {
            "AWS_CONTAINER_CREDENTIALS_FULL_URI": agent,
            "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": tmp_path / "token",
        },
        "task": {
            "AWS_CONTAINER_CREDENTIALS_FULL_URI": agent,
            "AWS_CONTAINER_AUTHORIZATION_TOKEN": "first",
        },
        "instance": {
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": f"{machine.endpoint}/",
            "AWS_EC2_METADATA_DISABLED": "false",
            "GCE_METADATA_HOST": NOWHERE.removeprefix("http://"),
        },
        "workload": {"GCE_METADATA_HOST": machine.endpoint.removeprefix("http://")},
    }


@pytest.mark.parametrize("source", ["process", "pod", "task", "instance", "workload"])
def test_temporary_credentials_are_used_and_renewed(start_server, tmp_path, source):
    with Cloud(google=source == "workload") as cloud, Machine(cloud) as machine:
        cloud.life_seconds = 6
        server = start_server(*cloud.flags, env=environment(sources(machine, tmp_path)[source]))
        cloud.life_seconds, first = 3600, cloud.used[-1]
        if source == "pod":
            (tmp_path / "token").write_text("second")
            machine.agent_token = "second"
        wait_until(lambda: assert_works(server) or cloud.used[-1] != first, "it has new keys")
        asked = len(machine.asked)
        assert_works(server)
        assert len(machine.asked) == asked
    assert "secret/" not in server.log.read_text() and "session/" not in server.log.read_text()


@pytest.mark.parametrize(
    ("config", "variables", "words"),
    [
        ("", {"AWS_EC2_METADATA_DISABLED": "True"}, "AWS_EC2_METADATA_DISABLED is set"),
        ("[default]", {"AWS_PROFILE": "taem"}, "there is no profile 'taem'"),
        ("[default]\nrole_arn = other", {}, "role_arn, which is not supported"),
        ("[default]\nrole_arn = other\ncredential_process = true", {}, "role_arn, which is not"),
        ("[default]\nlogin_session = me", {}, "login_session, which is not supported"),
        ("[default]\nservices = own", {}, "there is no section 'services own'"),
        ("[default]\nsso_session = work", {}, "export-credentials"),
        ("[default]\ncredential_process = echo hush; exit 3", {}, "exit code 3"),
        ("[default]\ncredential_process = echo hush", {}, "did not print JSON"),
        ("[default]\ncredential_process = yes hush", {}, "did not end"),
        ("", {"AWS_CONTAINER_CREDENTIALS_FULL_URI": "http://agent.localhost:1/"}, "must be HTTPS"),
    ],
)
def test_a_source_that_fails_is_named_and_the_instances_role_is_not_taken(
    refusal, cloud, configured, tmp_path, config, variables, words
):
    with Machine(cloud) as machine:
        env = configured(config, **sources(machine, tmp_path)["instance"] | variables)
        said = refusal(*cloud.flags, *QUICKLY, env=env)
    assert words in said and "hush" not in said
    assert machine.asked == cloud.requests == []


@pytest.mark.parametrize(
    ("kind", "header"),
    [
        ("cloud", "x-amz-server-side-encryption-aws-kms-key-id"),
        ("google", "x-goog-encryption-kms-key-name"),
    ],
)
def test_every_upload_names_the_kms_key(start_server, request, kind, header):
    cloud = request.getfixturevalue(kind)
    assert_works(start_server(*cloud.flags, "--s3-kms-key", "alias/a:b", env=environment()))
    sent = {(it.method, it.headers.get(header)) for it in cloud.requests if it.method != "DELETE"}
    assert sent == {("PUT", "alias/a:b"), ("GET", None)}


def rule(inside, status="Enabled"):
    text = f"<Rule><Status>{status}</Status>{inside}</Rule>"
    return f"<LifecycleConfiguration xmlns='x'>{text}</LifecycleConfiguration>"


EXPIRY = "<NoncurrentVersionExpiration/>"


@pytest.mark.parametrize(
    ("versioning", "lifecycle", "warns"),
    [
        ("Suspended", None, False),
        ("Enabled", None, True),
        ("Enabled", rule(EXPIRY), False),
        ("Enabled", rule(f"<Filter><Prefix>sto</Prefix></Filter>{EXPIRY}"), False),
        ("Enabled", rule(f"<Filter><Prefix>logs/</Prefix></Filter>{EXPIRY}"), True),
        ("Enabled", rule(EXPIRY, "Disabled"), True),
        (
            "Enabled",
            rule("<Action><Delete/></Action><Condition><IsLive>false</IsLive></Condition>"),
            False,
        ),
    ],
)
def test_it_warns_of_versions_that_nothing_expires(
    start_server, cloud, versioning, lifecycle, warns
):
    status = f"<VersioningConfiguration><Status>{versioning}</Status></VersioningConfiguration>"
    cloud.settings = {"versioning": status, "lifecycle": lifecycle}
    server = start_server(*cloud.flags, env=environment())
    server.stop()
    assert ("versioning on" in server.log.read_text()) == warns


def test_a_process_may_give_keys_that_never_expire(start_server, cloud, configured):
    keys = json.dumps({"Version": 1, "AccessKeyId": ACCESS_KEY, "SecretAccessKey": SECRET_KEY})
    env = configured(f"[default]\ncredential_process = echo '{keys}'")
    assert_works(start_server(*cloud.flags, env=env))
    assert cloud.requests[0].target == f"/{NAME}/store/probe"


def test_keys_that_the_service_calls_expired_are_renewed_at_once(start_server, cloud, tmp_path):
    with Machine(cloud) as machine:
        server = start_server(*cloud.flags, env=environment(sources(machine, tmp_path)["task"]))
        cloud.expire(first := cloud.used[-1])
        assert_works(server)
    assert cloud.used[-1] != first


def test_a_profile_that_loses_its_keys_does_not_become_the_instance(
    start_server, cloud, configured, tmp_path
):
    with Machine(cloud) as machine:
        keys = cloud.issue()
        text = "[default]\naws_access_key_id = {AccessKeyId}\naws_session_token = {Token}\n"
        text += "aws_secret_access_key = {SecretAccessKey}"
        env = configured(text.format(**keys), **sources(machine, tmp_path)["instance"])
        server = start_server(*cloud.flags, "--s3-retry-seconds", "0.2", env=env)
        configured("")
        cloud.expire(keys["AccessKeyId"])
        with pytest.raises(shardkeep.Error, match="ExpiredToken"):
            shardkeep.connect(server.address, timeout=2).save("run/a", {})
    assert machine.asked == [] and "has no keys now" in server.log.read_text()


def test_a_busy_instance_is_asked_again(start_server, cloud, tmp_path):
    with Machine(cloud) as machine:
        replies, answer = [Reply(503), Reply(429)], machine.answer
        machine.answer = lambda request: replies.pop() if replies else answer(request)
        assert_works(
            start_server(*cloud.flags, env=environment(sources(machine, tmp_path)["instance"]))
        )
    assert not replies


WRONG = "aws_access_key_id = A\naws_secret_access_key = B\naws_session_token = C\n"
GIVES_KEYS = json.dumps(
    {"Version": 1, "AccessKeyId": ACCESS_KEY, "SecretAccessKey": SECRET_KEY}
    | {"Expiration": "2099-04-22 22:56:02+00:00", "Remark": "a ; b # c"}
)


@pytest.mark.parametrize(
    ("credentials", "config"),
    [
        (PAIR, WRONG),
        (PAIR, "credential_process = false"),
        ("", f"{WRONG}credential_process = echo '{GIVES_KEYS}'"),
    ],
    ids=["no stale token", "the file before a process", "a process before the configuration"],
)
def test_a_profile_gives_the_keys_that_botocore_takes(
    start_server, cloud, configured, tmp_path, credentials, config
):
    (tmp_path / "keys").write_text(f"[default]\n{credentials}")
    env = configured(f"[default]\n{config}", AWS_SHARED_CREDENTIALS_FILE=tmp_path / "keys")
    oracle = "import botocore.session as s; k = s.get_session().get_credentials()"
    oracle += "; print(k.access_key, k.token)"
    taken = subprocess.check_output([sys.executable, "-c", oracle], env=env, text=True)
    assert taken.split() == [ACCESS_KEY, "None"]
    assert_works(start_server(*cloud.flags, env=env))


@pytest.mark.parametrize(
    ("config", "variables", "words"),
    [
        (f"[default]\n{PAIR}role_arn = other", {}, "its role_arn is not"),
        ("[default]", KEYS | {"AWS_PROFILE": "taem"}, "there is no profile 'taem'"),
    ],
)
def test_it_warns_of_a_setting_that_has_no_effect(
    start_server, cloud, configured, config, variables, words
):
    server = start_server(
        *cloud.flags, "--s3-addressing", "virtual", env=configured(config, **variables)
    )
    assert_works(server)  # An IP address has no virtual hosts.
    assert server.log.read_text().count(words) == 1
