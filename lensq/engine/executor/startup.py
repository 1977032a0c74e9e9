"""Check the device, load the model, size the KV cache and capture the graphs.

A Triton kernel, the graphs or overlap that fails its check is replaced by plain PyTorch.
"""

import logging
from copy import copy
from dataclasses import replace
from typing import Any

import torch

from lensq.engine.checkpoint import Checkpoint
from lensq.engine.executor.cuda_graphs import Capture, DecodeGraphs
from lensq.engine.executor.encoder_cache import EncoderCache
from lensq.engine.executor.memory import count_blocks
from lensq.engine.executor.runner import Runner
from lensq.engine.executor.runtime_config import RuntimeConfig
from lensq.engine.executor.self_check import check_for, check_graphs, check_overlap
from lensq.engine.executor.step_inputs import StepInputs
from lensq.engine.layers.decoder import Decoder
from lensq.engine.layers.weights import Weights
from lensq.engine.models.family import Encoder, Family, family_of
from lensq.engine.options import EngineOptions
from lensq.engine.request import ModelError
from lensq.kernels.blocks import BLOCK_TOKENS, blocks_for
from lensq.kernels.fallback import WAITING

log = logging.getLogger(__name__)

TEXT_TOKENS = 1024  # an image fits if the KV cache holds it and so many more
LEAST_PIXELS, SLOW_PIXELS = 2**18, 2**22


def start(
    checkpoint: Checkpoint, family: Family, options: EngineOptions, runtime: RuntimeConfig
) -> tuple[RuntimeConfig, Runner, int]:
    """Returns `runtime` without the parts that failed, a runner, and its number of KV blocks."""

    def fall_back(part: str, cause: object, **changes: Any) -> None:
        nonlocal runtime
        log.warning("%s falls back to plain PyTorch, which is slower: %s", part, cause)
        runtime = replace(runtime, fallbacks=(*runtime.fallbacks, part), **changes)

    def recover(operation: str, error: Exception) -> bool:
        if replaced := runtime.kernels.fall_back(operation):
            fall_back(operation, error)
        if replaced and runtime.capture and operation in WAITING:
            fall_back("graphs", f"PyTorch's {operation} waits for the device", capture=None)
        return replaced

    check_for(family, checkpoint.awq_group, runtime, recover)
    if runtime.overlap:
        try:
            check_overlap(runtime.device)
        except Exception as error:
            fall_back("overlap", error, overlap=False)
    encoder, decoder = _load(checkpoint, family, runtime)
    blocks = _size_cache(checkpoint, family, encoder, decoder, runtime, options)
    images = EncoderCache(encoder, runtime, options.encoder_cache_bytes)
    runner = Runner(decoder, images, runtime, blocks)
    if runtime.capture:
        try:
            width = min(blocks, blocks_for(decoder.config.context))
            runner.graphs = _checked_graphs(runner, runtime, runtime.capture, width)
        except Exception as error:
            fall_back("graphs", error, capture=None)
    return runtime, runner, blocks


def _load(
    checkpoint: Checkpoint, family: Family, runtime: RuntimeConfig
) -> tuple[Encoder, Decoder]:
    kernels, device, dtype = runtime.kernels, runtime.device, runtime.dtype
    weights = Weights(checkpoint.tensors(), kernels, device, dtype, checkpoint.awq_group)
    try:
        parts = family.load(weights)
    except torch.OutOfMemoryError as error:
        raise ModelError(f"the weights of {checkpoint.name} do not fit on {device}") from error
    weights.finish()
    return parts


def _size_cache(
    checkpoint: Checkpoint,
    family: Family,
    encoder: Encoder,
    decoder: Decoder,
    runtime: RuntimeConfig,
    options: EngineOptions,
) -> int:
    """If the largest image does not fit, try smaller ones, to name a `max_pixels` that does."""

    def measure(family: Family) -> tuple[int, bool]:
        blocks = count_blocks(family, encoder, decoder, runtime, options)
        needed = family.image_processor.largest_crop().length + TEXT_TOKENS
        return blocks, blocks * BLOCK_TOKENS >= min(needed, decoder.config.context)

    blocks, fits = measure(family)
    images, advice, smaller = family.image_processor, "", copy(checkpoint)
    pixels = images.largest_crop().pixels.size // 3 if images.takes_max_pixels else 0
    smaller.max_pixels = pixels
    while not (fits or advice) and smaller.max_pixels > LEAST_PIXELS:
        smaller.max_pixels //= 2
        if measure(family_of(smaller))[1]:
            advice = f"; a max_pixels of {smaller.max_pixels} fits"
    if blocks < 1:
        raise ModelError(
            f"{checkpoint.name} and its largest image leave no room for a KV cache{advice}"
        )
    if not fits:
        tokens = blocks * BLOCK_TOKENS
        log.warning("the KV cache holds %d tokens, too few for the largest image%s", tokens, advice)
    elif pixels > SLOW_PIXELS and runtime.device.type == "cuda" and not checkpoint.max_pixels:
        log.warning("images keep up to %d pixels; a lower max_pixels is much faster", pixels)
    return blocks


def _checked_graphs(
    runner: Runner, runtime: RuntimeConfig, capture: Capture, width: int
) -> DecodeGraphs:
    buffers = StepInputs.padding(runtime.step_rows, width, runtime.device)
    graphs = DecodeGraphs(runner.forward, buffers, capture)
    check_graphs(graphs, runner.forward, runtime, width)
    return graphs
