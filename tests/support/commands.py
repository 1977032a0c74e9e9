"""The `lensq` command as a user runs it, and every process that comes of it."""

import os
import secrets
import shutil
import subprocess
import sys
from contextlib import suppress

import psutil

from tests.support.waiting import alive, eventually

# A shell's background jobs ignore Ctrl-C, and so would their children.
AS_IN_A_TERMINAL = (shutil.which("env"), "--default-signal=INT")


class Command:
    def __init__(self, *arguments, env=None, **options):
        self._mark = secrets.token_hex(8)
        self.process = subprocess.Popen(
            [*AS_IN_A_TERMINAL, sys.executable, "-m", "lensq", *map(str, arguments)],
            env=os.environ | (env or {}) | {"LC_TEST_MARK": self._mark},
            start_new_session=True,
            text=True,
            **options,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        assert eventually(lambda: not self.family(), seconds=20)

    def family(self, named=""):
        """Found by their environment, so that orphans count too. Sandboxes inherit `LC_*`."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                marked = process.environ().get("LC_TEST_MARK") == self._mark
                if marked and alive(process) and (not named or named in process.cmdline()[:5]):
                    found.append(process)
        return found

    def press_ctrl_c(self):
        os.killpg(self.process.pid, 2)


def lensq(*arguments, **options):
    """Run to the end. Returns the exit code, standard output and standard error."""
    with Command(*arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options) as command:
        out, err = command.process.communicate()
    assert "Traceback" not in err
    return command.process.returncode, out, err
