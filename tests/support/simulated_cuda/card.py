"""What the simulated card holds, and what has been asked of it."""

import traceback
from dataclasses import dataclass, field

import torch

TOKEN = 100  # the one that the sampler always chooses


class CudaError(RuntimeError):
    """Real CUDA would have raised, or misbehaved."""


@dataclass
class Card:
    free_bytes: int  # before any tensor is made
    capability: tuple[int, int]
    processors: int
    expandable_segments: bool = False
    allocated: int = 0
    peak: int = 0
    capturing: bool = False
    launches: list[str] = field(default_factory=list)
    waits: list[str] = field(default_factory=list)
    compiles: list[str] = field(default_factory=list)
    downloads: list[torch.UntypedStorage] = field(default_factory=list)  # still on their way

    def wait(self, cause):
        """The host stops until the device has caught up."""
        self.forbid_in_capture(cause)
        self.waits.append(f"{cause} at {caller()}")
        self.downloads.clear()

    def forbid_in_capture(self, action):
        if self.capturing:
            raise CudaError(f"{action} while a graph is captured, at {caller()}")


class Allocation:
    """Bytes of a card's memory, for as long as this object lives."""

    def __init__(self, card, size):
        self._card, self.size = card, 0
        size += -size % 512
        if card.allocated + size > card.free_bytes:
            raise torch.OutOfMemoryError(f"no room for {size} bytes at {caller()}")
        self.size = size
        card.allocated += size
        card.peak = max(card.peak, card.allocated)

    def __del__(self):
        self._card.allocated -= self.size


def caller():
    """The innermost line of lensq on the stack."""
    for frame, line in traceback.walk_stack(None):
        if frame.f_globals.get("__name__", "").startswith("lensq."):
            return f"{frame.f_globals['__name__']}:{line}"
    return "no line of lensq"
