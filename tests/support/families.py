"""What the tests of every model family share."""

from functools import cache

from tests.support.engine_driver import Driver
from tests.support.samples import (
    Picture,
    ask,
)

CONVERSATION = ask("Look:", Picture(250, 150), "What is it?")


@cache
def driver_for(model):
    return Driver(model)


def thinnest(name, detail):
    return {"smolvlm": 10**9, "minicpm": 1000, "phi": 335 if detail == "low" else 671}.get(
        name, 200
    )
