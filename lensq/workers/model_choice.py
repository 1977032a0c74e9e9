"""What the worker tells its children to load, and what the engine tells it back."""

from dataclasses import dataclass
from pathlib import Path

from lensq.engine.options import EngineOptions


@dataclass(frozen=True, kw_only=True)
class ModelChoice(EngineOptions):
    """A model, with the options of the engine that runs it."""

    model: str  # a folder, `name` or `name@revision`
    max_pixels: int | None = None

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
