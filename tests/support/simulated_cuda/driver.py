"""`torch.cuda` and Triton's launcher, for a simulated card."""

from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.fx.experimental._config
import triton

from tests.kernels.triton_compile import AbsentDriver
from tests.support.simulated_cuda.card import Allocation, CudaError, caller
from tests.support.simulated_cuda.disguise import Disguise
from tests.support.simulated_cuda.operators import Operators

NODE_BYTES = 8192  # a guess at what the driver keeps for each launch in a graph
LARGEST_GRID = (2**31 - 1, 65535, 65535)


@contextmanager
def plugged_in(card):
    def set_allocator(settings):
        card.expandable_segments = "expandable_segments:True" in settings

    major, minor = card.capability
    triton.runtime.driver.set_active(AbsentDriver(10 * major + minor))
    launcher = _TritonLauncher(card)
    with ExitStack() as stack:
        for change in (
            patch.multiple(torch.cuda, **_cuda_functions(card)),
            patch.object(torch._C, "_accelerator_setAllocatorSettings", set_allocator),
            patch.object(triton.JITFunction, "__getitem__", lambda *key: partial(launcher, *key)),
            Disguise(card),
            Operators(card),
        ):
            stack.enter_context(change)
        yield


def _cuda_functions(card):
    major, minor = card.capability
    properties = SimpleNamespace(
        major=major,
        minor=minor,
        multi_processor_count=card.processors,
        total_memory=card.free_bytes,
    )
    event = SimpleNamespace(synchronize=partial(card.wait, "an event"))
    return {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "set_device": lambda _: None,
        "get_device_capability": lambda *_: card.capability,
        "get_device_properties": lambda *_: properties,
        "synchronize": lambda *_: card.wait("synchronize"),
        "current_stream": lambda *_: SimpleNamespace(record_event=lambda: event),
        "stream": nullcontext,
        "empty_cache": lambda: None,
        "mem_get_info": lambda *_: (card.free_bytes - card.allocated, card.free_bytes),
        "memory_allocated": lambda *_: card.allocated,
        "max_memory_allocated": lambda *_: card.peak,
        "reset_peak_memory_stats": lambda *_: setattr(card, "peak", card.allocated),
        "graph_pool_handle": lambda: [Allocation(card, 0)],
        "CUDAGraph": partial(_Graph, card),
        "graph": lambda graph, pool: graph.capturing(pool),
    }


class _Graph:
    def __init__(self, card):
        self._card, self._memory = card, None

    @contextmanager
    def capturing(self, pool):
        """A pool keeps the most memory that any of its graphs has used."""
        card, kept = self._card, pool.pop().size
        first, card.peak, card.capturing = len(card.launches), card.allocated, True
        try:
            yield
        finally:
            card.capturing = False
        pool.append(Allocation(card, max(kept, card.peak - card.allocated)))
        self._memory = pool, Allocation(card, NODE_BYTES * (len(card.launches) - first))

    def replay(self):
        self._card.launches.append("graph")


class _TritonLauncher:
    """No kernel is built. Triton's own binder says which launches would need a new one."""

    def __init__(self, card):
        self._card, self._binders, self._compiled = card, {}, set()

    def __call__(self, kernel, grid, *arguments, **constants):
        name = kernel.fn.__name__
        if name not in self._binders:
            self._binders[name] = kernel.create_binder()[-1]
        with torch._C.DisableTorchFunction():
            if any(isinstance(x, torch.Tensor) and not x.is_meta for x in arguments):
                raise CudaError(f"{name} is given a pointer to the host, at {caller()}")
            _, specialization, options = self._binders[name](*arguments, **constants)
        if any(size > most for size, most in zip(grid, LARGEST_GRID, strict=False)):
            raise CudaError(f"{name} has the grid {grid}, at {caller()}")
        if (key := (name, *specialization, *options.items())) not in self._compiled:
            self._card.forbid_in_capture(f"compiling {name}")
            self._compiled.add(key)
            self._card.compiles.append(name)
        self._card.launches.append(name)
