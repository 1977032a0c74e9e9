import os
import subprocess
import sys
from contextlib import contextmanager


@contextmanager
def in_background(*arguments, env=None):
    """As a script's `lensq ... &` starts it, with SIGINT ignored."""
    command = ["env", "--ignore-signal=INT", sys.executable, "-m", "lensq", *map(str, arguments)]
    env = os.environ | (env or {})
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()
