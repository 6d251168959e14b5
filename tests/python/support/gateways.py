"""Runs the real `shardkeep web` for tests."""

import http.client
import json
import os
import subprocess
from dataclasses import dataclass
from email.message import Message

from servers import program


@dataclass
class Reply:
    status: int
    headers: Message
    body: bytes

    def json(self):
        return json.loads(self.body)


class Gateway:
    """A gateway process on loopback, in front of the server at `server`."""

    def __init__(self, server, *flags, listen="127.0.0.1:0", env=None, under=()):
        command = [program("shardkeep"), "web", "--json", "--server", server, "--listen", listen]
        self.process = subprocess.Popen(
            [*under, *command, *map(str, flags)],
            stdout=subprocess.PIPE,
            env=os.environ | (env or {}),
        )
        line = self.process.stdout.readline()
        assert line, f"the gateway exited with {self.process.wait()}"
        self.url = json.loads(line)["url"]
        self.port = int(self.url.rpartition(":")[2])

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)

    def request(self, path, method="GET", token=None, follow=True, **headers):
        """A header's name has an underscore for each hyphen."""
        sent = {name.replace("_", "-"): value for name, value in headers.items()}
        sent |= {"Authorization": f"Bearer {token}"} if token else {}
        connection = self.connect()
        try:
            connection.request(method, path, headers=sent)
            response = connection.getresponse()
            reply = Reply(response.status, response.headers, response.read())
        finally:
            connection.close()
        if follow and reply.status == 307:
            return self.request(reply.headers["Location"], method, token, **headers)
        return reply

    def stop(self):
        """A gateway that had crashed fails the test."""
        self.process.terminate()
        try:
            assert self.process.wait(timeout=30) == 0
        finally:
            self.process.kill()
            self.process.stdout.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
