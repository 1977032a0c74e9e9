"""Mistakes that a change to the engine could make. Each is a patch, to be entered."""

from unittest.mock import patch

import torch
import triton

from lensq.engine.executor import memory, runner, step_inputs
from lensq.engine.layers import rope
from lensq.engine.sampling import logits_processors, sampler
from lensq.kernels import layout, transfers
from lensq.kernels.triton import decode_attention


def _before(owner, name, extra):
    """Call `extra` with the same arguments first."""
    original = getattr(owner, name)

    def changed(*arguments, **options):
        extra(*arguments, **options)
        return original(*arguments, **options)

    return patch.object(owner, name, changed)


def _left_on_host(values, device, dtype=None):
    return torch.as_tensor(values, dtype=dtype)


def _not_pinned(values, device):
    return torch.as_tensor(values).to(device, non_blocking=True)


def _no_compiler(kernel, grid):
    raise RuntimeError("Failed to find C compiler")


def _hoard(family, encoder, decoder, runtime):
    torch.empty(4 * 2**30, dtype=torch.uint8, device=runtime.device)


def _with_graphs_forgotten(self, plan):
    self.graphs = None


FAULTS = {
    "a mask stays on the host": patch.object(logits_processors, "upload", _left_on_host),
    "Triton gets a host tensor": patch.object(layout, "upload", _left_on_host),
    "a download is not awaited": _before(
        transfers.Download, "wait", lambda self: setattr(self, "_arrived", None)
    ),
    "top-p reads a value": _before(sampler, "_cut", lambda ranked, top_p: bool(top_p.any())),
    "an upload is not pinned": patch.object(step_inputs, "upload", _not_pinned),
    "the decoder reads a value": _before(rope.Rope, "__call__", lambda _, x: int(x.max())),
    "graphs are not replayed": _before(runner.Runner, "submit", _with_graphs_forgotten),
    "a kernel is specialised on a step's sizes": patch.object(
        decode_attention, "_decode", triton.jit(decode_attention._decode.fn)
    ),
    "a step holds 4 GiB more": _before(memory, "profile_run", _hoard),
    "nothing compiles": patch.object(triton.JITFunction, "__getitem__", _no_compiler),
}
