"""A bucket in memory that answers as the clouds' documents say, and the services that issue keys.

Every signature is checked against botocore's. All of it is on loopback.
"""

import base64
import hashlib
import hmac
import json
import re
import time
import zlib
from datetime import datetime, timezone
from urllib.parse import parse_qsl, quote_plus, unquote

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from s3_proxy import Reply, Service, error
from seaweed import ACCESS_KEY, SECRET_KEY

NAME = "checkpoints"


class Cloud(Service):
    """One bucket, NAME. Its attributes say how it behaves."""

    def __init__(self, google=False):
        self.google = google
        self.region = "auto" if google else "us-east-1"
        self.only_virtual = False
        self.may_delete = True
        self.life_seconds = 3600
        self.settings = {"versioning": "<VersioningConfiguration/>"}
        self.objects = {}
        self.requests = []
        self.used = []
        self._own = "x-goog-" if google else "x-amz-"
        self._keys = {ACCESS_KEY: (SECRET_KEY, None, float("inf"))}
        super().__init__()
        self.url = f"{'gs' if google else 's3'}://{NAME}/store"
        self.flags = "--object-store", self.url, "--s3-endpoint", self.endpoint

    def issue(self):
        """Temporary keys, as containers' agents and instances give them."""
        key, expiry = f"ASIA{len(self._keys)}", int(time.time()) + self.life_seconds
        secret, token, _ = self._keys[key] = f"secret/{key}+", f"session/{key}+==", expiry
        ends = f"{datetime.fromtimestamp(expiry, timezone.utc):%FT%TZ}"
        return {"AccessKeyId": key, "SecretAccessKey": secret, "Token": token, "Expiration": ends}

    def expire(self, key):
        self._keys[key] = *self._keys[key][:2], 0

    def answer(self, request):
        self.requests.append(request)
        path, _, query = request.target.partition("?")
        if not request.headers["host"].startswith(f"{NAME}."):
            if self.only_virtual:
                return error(403, "PathStyleRequestNotAllowed")
            path = path.removeprefix(f"/{NAME}")
        if any(re.match("x-(amz|goog)-", it) and self._own not in it for it in request.headers):
            return error(400, "ExcessHeaderValues")
        if refusal := self._refusal(request):
            return refusal
        if path == "/":
            return self._describe(dict(parse_qsl(query, keep_blank_values=True)))
        return getattr(self, f"_{request.method.lower()}")(unquote(path[1:]), request)

    def _refusal(self, request):
        given = request.headers["authorization"]
        if self.google and given.startswith("Bearer session/"):
            key = given.removeprefix("Bearer session/").rstrip("+=")
        else:
            key, region = re.search(r"=(.+?)/\d+/(.+?)/", given).groups()
            if region != self.region:
                moved = error(301, "PermanentRedirect")
                return Reply(301, moved.body, {"x-amz-bucket-region": self.region})
            if key not in self._keys or given != self._authorization(request, key):
                return error(403, "SignatureDoesNotMatch")
            if request.headers.get("x-amz-security-token") != self._keys[key][1]:
                return error(403, "InvalidToken")
        self.used.append(key)
        return error(400, "ExpiredToken") if time.time() > self._keys[key][2] else None

    def _authorization(self, request, key):
        names = re.search("SignedHeaders=(.+?),", request.headers["authorization"])[1].split(";")
        needed = {"host", *(it for it in request.headers if it.startswith(self._own))}
        headers = {name: request.headers[name] for name in {*names, *needed}}
        # The URL is made afresh from what it means, as a service does.
        path, _, query = request.target.partition("?")
        path = "/".join(quote_plus(unquote(it)).replace("+", "%20") for it in path.split("/"))
        url = f"http://{headers['host']}{path}"
        asked = AWSRequest(request.method, url, headers, params=dict(parse_qsl(query, True)))
        asked.context["timestamp"] = now = headers[f"{self._own}date"]
        secret = self._keys[key][0]
        signer = S3SigV4Auth(Credentials(key, secret), "s3", self.region)
        signer.payload = lambda _: headers[f"{self._own}content-sha256"]
        canonical = signer.canonical_request(asked)
        signed = f"SignedHeaders={';'.join(sorted(headers))}"
        if not self.google:
            code = signer.signature(signer.string_to_sign(asked, canonical), asked)
            return f"AWS4-HMAC-SHA256 Credential={signer.scope(asked)}, {signed}, Signature={code}"
        scope, code = f"{now[:8]}/auto/storage/goog4_request", f"GOOG4{secret}".encode()
        text = (
            f"GOOG4-HMAC-SHA256\n{now}\n{scope}\n{hashlib.sha256(canonical.encode()).hexdigest()}"
        )
        for step in *scope.split("/"), text:
            code = hmac.digest(code, step.encode(), "sha256")
        return f"GOOG4-HMAC-SHA256 Credential={key}/{scope}, {signed}, Signature={code.hex()}"

    def _put(self, key, request):
        headers, body = request.headers, request.body
        if self.google:
            only_new = headers.get("x-goog-if-generation-match") == "0"
        else:
            only_new = headers.get("if-none-match") == "*"
        digests = {
            "content-md5": hashlib.md5(body).digest(),
            "x-amz-checksum-crc32": zlib.crc32(body).to_bytes(4, "big"),
        }
        given = [base64.b64decode(headers[it]) == digests[it] for it in digests if it in headers]
        if given != [True]:
            return error(400, "BadDigest")
        new = body, {name: it for name, it in headers.items() if "-meta-" in name}
        if not only_new:
            self.objects[key] = new
        is_made = self.objects.setdefault(key, new) is new
        return Reply(200) if is_made else error(412, "PreconditionFailed")

    def _get(self, key, request):
        if key not in self.objects:
            return error(404, "NoSuchKey")
        body, headers = self.objects[key]
        first, last = request.headers["range"].removeprefix("bytes=").split("-")
        start, end = (int(first), int(last) + 1) if first else (max(len(body) - int(last), 0), None)
        part = body[start:end]
        place = f"bytes {start}-{start + len(part) - 1}/{len(body)}"
        return Reply(206, part, headers | {"content-range": place}) if part else Reply(416)

    def _delete(self, key, _):
        if not self.may_delete:
            return error(403, "AccessDenied")
        found = self.objects.pop(key, None)
        return error(404, "NoSuchKey") if self.google and not found else Reply(204)

    def _describe(self, query):
        if "list-type" not in query:
            text = self.settings.get(*query)
            return Reply(200, text.encode()) if text else error(404, "NoSuchConfiguration")
        after = query.get("continuation-token", "+/=").removeprefix("+/=")
        after = after or query.get("start-after", "")
        keys = sorted(it for it in [*self.objects] if it.startswith(query["prefix"]) and it > after)
        # As among deleted keys, every other page is empty.
        page = keys[:1000] if "continuation-token" in query or not after else []
        text = "<ListBucketResult><EncodingType>url</EncodingType>"
        if len(keys) > len(page):
            token = f"+/={page[-1] if page else after}"
            text += f"<IsTruncated>true</IsTruncated><NextContinuationToken>{token}"
            text += "</NextContinuationToken>"
        for key in page:
            size = len(self.objects.get(key, [b""])[0])
            text += f"<Contents><Key>{quote_plus(key, '/')}</Key><Size>{size}</Size></Contents>"
        return Reply(200, f"{text}</ListBucketResult>".encode())


class Machine(Service):
    """A container's agent, EC2's instance metadata, and Google's metadata server."""

    def __init__(self, cloud):
        self.asked = []
        self.agent_token = "first"
        self._cloud = cloud
        super().__init__()

    def answer(self, request):
        self.asked.append(request.target)
        headers, roles = request.headers, "/latest/meta-data/iam/security-credentials/"
        has_session = headers.get("x-aws-ec2-metadata-token") == "session=="
        if request.target == "/latest/api/token" and request.method == "PUT":
            return Reply(
                200 if "x-aws-ec2-metadata-token-ttl-seconds" in headers else 400, b"session=="
            )
        if request.target == roles and has_session:
            return Reply(200, b"train+er\n")
        is_pod = (
            request.target == "/v1/credentials" and headers["authorization"] == self.agent_token
        )
        if is_pod or (request.target == f"{roles}train+er" and has_session):
            return Reply(200, json.dumps(self._cloud.issue()).encode())
        if request.target.endswith("/default/token") and headers["metadata-flavor"] == "Google":
            token, life = self._cloud.issue()["Token"], self._cloud.life_seconds - 1
            return Reply(200, json.dumps({"access_token": token, "expires_in": life}).encode())
        return Reply(401)
