"""What the worker tells its children to load, and what the engine tells it back."""

from dataclasses import dataclass
from pathlib import Path

from lensq.engine.options import EngineOptions


@dataclass(frozen=True)
class ModelChoice:
    model: str  # a folder, `name` or `name@revision`
    device: str = "auto"
    dtype: str = "auto"
    kv_cache_bytes: int | None = None
    step_tokens: int | None = None
    max_pixels: int | None = None
    quantize: str | None = None

    @property
    def options(self) -> EngineOptions:
        return EngineOptions(
            device=self.device,
            dtype=self.dtype,
            quantize=self.quantize,
            kv_cache_bytes=self.kv_cache_bytes,
            step_tokens=self.step_tokens,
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
