"""Child processes that cannot outlive their parent, and the cores and descriptors they may use."""

import math
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

# A watcher in the child's process group waits on a pipe that only the parent can write to. However
# the parent ends, the pipe closes and the watcher kills the group, itself included.
_TETHER = 'exec 3<&0; (read _ <&3; kill -KILL 0) >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'
CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


class Tethered:
    """In a process group of its own: Ctrl-C reaches only the parent, which stops it in turn."""

    def __init__(
        self,
        command: list[str],
        stdout: int | None = None,
        env: Mapping[str, str] | None = None,
        inherit_env: bool = True,
    ) -> None:
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _TETHER, "lensq", *command],
            stdin=subprocess.PIPE,
            stdout=stdout,
            env={**(os.environ if inherit_env else {}), **(env or {})},
            start_new_session=True,
        )
        self.pid = self._process.pid

    def exit_code(self) -> int | None:
        return self._process.poll()

    def stop(self, patience: float = 0) -> int:
        """Ask it to end and wait `patience` seconds, then kill it and all that it started."""
        if patience:
            self._process.send_signal(signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(patience)
        self._process.kill()
        assert self._process.stdin
        self._process.stdin.close()
        return self._process.wait()


def python_module(name: str, *arguments: str) -> list[str]:
    """-P keeps files in the working folder from being imported in place of our own."""
    return [sys.executable, "-P", "-m", name, *arguments]


def work_in_long_turns() -> None:
    """Use `SCHED_BATCH`: a thread that wakes does not preempt another. Children inherit it."""
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def raise_open_file_limit() -> int:
    """Raise the soft limit, which is often only 1,024, and return it. Children inherit it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft := max(soft, min(hard, 2**16)), hard))
    return soft


def usable_cores() -> int:
    """Within this process's affinity and its container's quota."""
    cores = os.process_cpu_count() or 1
    quota, period = CPU_QUOTA.read_text().split() if CPU_QUOTA.is_file() else ("max", "")
    return cores if quota == "max" else min(cores, math.ceil(int(quota) / int(period)))
