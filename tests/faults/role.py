"""Runs a role with a store that misbehaves whenever a control file says so.

python -m tests.faults.role CONTROL BROKEN MODULE [ARGUMENT ...]
"""

import random
import runpy
import sys
import time
from pathlib import Path

from lensq.infra.store.base import StoreError
from lensq.service import recovery, webhooks
from lensq.service.services import Services

STALL_SECONDS = 2.5
WRITES = ("create", "put", "delete", "clear")


class Unreliable:
    def __init__(self, store, control, broken):
        self._store, self._control, self._broken = store, control, broken

    def __getattr__(self, name):
        def call(*arguments, **options):
            trouble = self._control.read_text() if random.random() < 0.5 else ""
            if trouble == "fail":
                raise StoreError("it failed on purpose")
            if trouble == "stall":
                time.sleep(random.uniform(0, STALL_SECONDS))
            if (name, self._broken) == ("create", "create-only"):
                return self._store.put(*arguments) or True
            answer = getattr(self._store, name)(*arguments, **options)
            if trouble == "lose" and name in WRITES:
                if random.random() < 0.5:  # as boto3 would, which then meets its own first try
                    return getattr(self._store, name)(*arguments)
                raise StoreError("its reply was lost on purpose")
            return answer

        return call


def main():
    _, control, broken, *sys.argv = sys.argv
    start = Services.__init__
    Services.__init__ = lambda services, settings, store, *rest: start(
        services, settings, Unreliable(store, Path(control), broken), *rest
    )
    webhooks.PAUSES = (1,) * 30
    if broken == "recovery":
        recovery.recover = lambda _: None
    runpy.run_module(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
