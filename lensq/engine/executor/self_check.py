"""Check kernels, graphs and overlap at a model's own sizes, on the device that will run them.

Each check raises if what it checks is wrong.
"""

from array import array
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lensq.engine.core.plan import PENDING, ScheduledSequence
from lensq.engine.executor.runner import NO_DRAFT, verify_drafts
from lensq.engine.executor.runtime_config import QUANTIZATIONS, RuntimeConfig
from lensq.engine.executor.step_inputs import Feedback, StepInputs
from lensq.engine.layers.vision.qwen_tower import MERGE
from lensq.engine.models.family import Family
from lensq.kernels.blocks import BLOCK_TOKENS
from lensq.kernels.check import (
    OPERATIONS,
    TOLERANCES,
    KernelMismatchError,
    Recover,
    Shapes,
    check,
)
from lensq.kernels.shared_prefixes import prefix_table
from lensq.kernels.transfers import upload

Forward = Callable[[StepInputs], Tensor]
EVERY_AWQ_TILE = Shapes(awq_tokens=(1, 19, 100, 200, 300))


def check_for(
    family: Family,
    awq_group: int | None,
    runtime: RuntimeConfig,
    recover: Recover | None = None,
    lengths: Shapes | None = None,
) -> dict[str, float]:
    """The kernels that the model will use against the reference. Returns each one's error."""
    decoder, tower, gpu = family.decoder, family.tower, runtime.device.type == "cuda"
    attention, mlp = decoder.blocks[0].mixer, decoder.blocks[0].feed_forward
    shapes = replace(
        lengths or (EVERY_AWQ_TILE if gpu else Shapes()),
        width=decoder.width,
        inner=mlp.inner,
        heads=attention.heads,
        kv_heads=attention.kv_heads,
        head_size=attention.head_size,
        tower_width=tower.width,
        tower_heads=tower.heads,
        tower_head_size=tower.head_size,
        awq=(attention.heads * attention.head_size, decoder.width, awq_group or 0),
    )
    used = {"awq_linear": awq_group, "norm_heads": attention.head_norms, "tower_rope": tower.rotary}
    used |= {f"{name}_linear": name == runtime.kernels.quantize for name in QUANTIZATIONS}
    used["tied_linear"] = decoder.tied
    operations = tuple(name for name in OPERATIONS if used.get(name, True))
    kernels, device, dtype = runtime.kernels, runtime.device, runtime.dtype
    if gpu and tower.rotary:  # Triton builds a kernel for each width, and Qwen's towers have more
        own = Shapes(tower.width, tower.padded_inner, tower_width=tower.width * MERGE**2)
        rowwise = ("add_rms_norm", "gated_silu") if tower.rms_norms else ("add_layer_norm",)
        check(kernels, own, device, dtype, rowwise, recover=recover)
    return check(kernels, shapes, device, dtype, operations, recover=recover)


def check_graphs(graphs: Forward, eager: Forward, runtime: RuntimeConfig, width: int) -> None:
    """The largest graphs against eager steps. They write to the first `width` blocks at most."""
    count = min(runtime.step_rows, width * BLOCK_TOKENS)
    group = prefix_table([(1, [*range(BLOCK_TOKENS, count)])], count)
    for seed, shared_prefixes in enumerate([None, upload(group, runtime.device)]):
        token_ids = np.random.default_rng(seed).integers(256, size=count).tolist()
        inputs, _ = StepInputs.of([_scheduled(0, token_ids, width)], 1, runtime.device)
        inputs = replace(inputs, metadata=replace(inputs.metadata, shared_prefixes=shared_prefixes))
        # The graph goes first, so that it finds none of the eager step's keys in the cache.
        replayed, expected = graphs(inputs).float(), eager(inputs).float()
        error = float(((replayed - expected).norm(dim=1) / expected.norm(dim=1)).max())
        if not error <= TOLERANCES[runtime.dtype]:
            raise KernelMismatchError(f"a replayed graph is off an eager step by {error:.2g}")


def check_overlap(device: torch.device) -> None:
    """Steps that take their tokens from the device against the same steps, planned afterwards."""
    # Sequences accept 0 of 2 drafts, 2 of 2, 1 of 3 and 0 of 0. Two move back into another block.
    drafts = np.array([9, 2, NO_DRAFT, 4, 5, NO_DRAFT, 7, 1, 9, NO_DRAFT, NO_DRAFT])
    sampled = upload(np.arange(1, len(drafts) + 1), device)
    start = BLOCK_TOKENS + 1

    def placed(plan: list[ScheduledSequence], feedback: Feedback | None = None) -> Tensor:
        inputs, _ = StepInputs.of(plan, len(plan), device, feedback)
        parts = inputs.token_ids, inputs.metadata.context_lengths, inputs.metadata.slots
        return torch.column_stack([*parts, inputs.positions])

    for guesses, outcomes in [
        (drafts, [(1, 2), (6, 0), (8, 2), (11, 0)]),  # the next token, and the drafts rejected
        (np.full_like(drafts, NO_DRAFT), [(1, 0), (2, 0)]),
    ]:
        ahead = [_scheduled(start, [PENDING], 2, n) for n in range(len(outcomes))]
        plain = [_scheduled(start - rejected, [token], 2) for token, rejected in outcomes]
        if not placed(ahead, verify_drafts(sampled, guesses)).equal(placed(plain)):
            raise KernelMismatchError("a step that takes its tokens from the device is misplaced")


def _scheduled(start: int, token_ids: list[int], width: int, source: int = -1) -> ScheduledSequence:
    table = array("i", reversed(range(width)))
    return ScheduledSequence(start, token_ids, [], source, table, 0, None, (), "")
