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

    @contextlib.contextmanager
    def start(self, *words, **streams):
        """Waits for the command as the block ends. A command that would hang the test is killed."""
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
        command = [program("shardkeep"), *map(str, words)]
        with subprocess.Popen(command, env=self.environment, text=True, **streams) as process:
            try:
                yield process
                process.wait(timeout=60)
            finally:
                process.kill()

    def run(self, *words, code=0):
        """Returns standard output and standard error, after checking the exit code."""
        with self.start(*words) as process:
            output, errors = process.communicate(timeout=300)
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
