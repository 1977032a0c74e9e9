"""The sampling settings that a checkpoint's publisher chose, for requests that name none."""

from dataclasses import replace
from typing import Any

from lensq.engine.checkpoint import Checkpoint
from lensq.engine.request import ModelError, Request

_RANGES = {"repetition_penalty": (0.1, 10), "top_k": (-1, 2**31), "top_p": (0, 1), "min_p": (0, 1)}


class GenerationConfig:
    """Its temperature and `do_sample` are not read, so decoding is greedy unless a request asks."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        stored = checkpoint.read("generation_config.json")
        settings: dict[str, Any] = {x: stored[x] for x in _RANGES if stored.get(x) is not None}
        for name, value in settings.items():
            low, high = _RANGES[name]
            if not (isinstance(value, int | float) and low <= value <= high):
                raise ModelError(
                    f"{checkpoint.name} has {name} {value!r} in generation_config.json; "
                    f"it must be a number from {low} to {high}"
                )
        if "top_k" in settings:
            settings["top_k"] = max(int(settings["top_k"]), 0)
        # A top_k of 1 is how some publishers say "greedy". It would undo a request's temperature.
        if settings.get("top_k") == 1:
            settings = {"repetition_penalty": settings.get("repetition_penalty")}
        self._settings = settings

    def apply(self, request: Request) -> Request:
        sampling = request.sampling
        missing = {name: x for name, x in self._settings.items() if getattr(sampling, name) is None}
        return replace(request, sampling=replace(sampling, **missing)) if missing else request
