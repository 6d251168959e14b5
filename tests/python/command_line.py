"""Runs the real `shardkeep` command for tests."""

import contextlib
import json
import os
import pty
import subprocess

from servers import program


class CommandLine:
    def __init__(self, address, **environment):
        self.environment = os.environ | {"SHARDKEEP_SERVER": address} | environment

    def start(self, *words, **streams):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
        command = [program("shardkeep"), *map(str, words)]
        return subprocess.Popen(command, env=self.environment, text=True, **streams)

    def run(self, *words, code=0):
        """Returns standard output and standard error, after checking the exit code."""
        with self.start(*words) as process:
            try:
                output, errors = process.communicate(timeout=300)
            finally:
                process.kill()
        assert process.returncode == code, output + errors
        return output, errors

    def __call__(self, *words, code=0):
        return self.run(*words, code=code)[0]

    def json(self, *words, code=0):
        return json.loads(self(*words, "--json", code=code))

    def error(self, *words, code=2):
        output, errors = self.run(*words, code=code)
        assert not output
        return errors

    def on_terminal(self, *words):
        """All that the command shows on a terminal."""
        ours, theirs = pty.openpty()
        shown = b""
        with self.start(*words, stdout=theirs, stderr=theirs) as process:
            os.close(theirs)
            with contextlib.suppress(OSError):  # A closed terminal gives EIO.
                while data := os.read(ours, 4096):
                    shown += data
        os.close(ours)
        assert process.returncode == 0, shown
        return shown.decode().replace("\r\n", "\n")
