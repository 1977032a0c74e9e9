"""What the worker tells its children to load, and what the engine tells it back."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from lensq.engine.options import EngineOptions

_DEVICES = re.compile(r"auto|all|cuda|cpu(,cpu)*|cuda:\d+(,cuda:\d+)*")


@dataclass(frozen=True, kw_only=True)
class ModelChoice(EngineOptions):
    """A model, with the options of the engines that run it. `device` may be a list, or `all`."""

    model: str  # a folder, `name` or `name@revision`
    max_pixels: int | None = None
    worker_devices: tuple[str, ...] = ()  # for one engine: its own device and the others'

    def __post_init__(self) -> None:
        """Raises `ValueError`. The engine checks that the devices exist."""
        names = self.device.split(",")
        if not _DEVICES.fullmatch(self.device):
            raise ValueError(
                f"the device must be auto, all, cpu, cuda, cuda:N, or a list such as "
                f"cuda:0,cuda:1 or cpu,cpu; it is {self.device!r}"
            )
        if "cpu" not in names and len({*names}) < len(names):
            raise ValueError(f"a GPU takes one engine, but {self.device} names one twice")

    def on(self, device: str, devices: list[str]) -> Self:
        """For one engine of a worker. Engines on the CPU share its memory equally."""
        sharers = devices.count(device)
        return replace(
            self,
            device=device,
            worker_devices=tuple(devices),
            memory_share=1 / sharers,
            kv_cache_bytes=self.kv_cache_bytes and self.kv_cache_bytes // sharers,
        )

    @property
    def source(self) -> tuple[str, str | None, int | None]:
        """The arguments of a `Checkpoint`."""
        name, at, revision = self.model.rpartition("@")
        if at and not Path(self.model).is_dir():
            return name, revision, self.max_pixels
        return self.model, None, self.max_pixels


@dataclass(frozen=True)
class Loaded:
    device: str
    dtype: str
    fingerprint: str  # the `system_fingerprint` of its answers
    step_sequences: int
    fallbacks: tuple[str, ...] = ()  # parts that failed their check, and run as plain PyTorch
