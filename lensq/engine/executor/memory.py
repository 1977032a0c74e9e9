"""How many KV blocks there is room for."""

import math
from dataclasses import replace
from pathlib import Path

import torch

from lensq.engine.core.cache_specs import block_values
from lensq.engine.executor.runtime_config import RuntimeConfig
from lensq.engine.executor.step_inputs import StepInputs
from lensq.engine.layers.decoder import Decoder, ImageRows
from lensq.engine.models.family import Encoder, Family
from lensq.engine.options import EngineOptions
from lensq.engine.request import Sampling
from lensq.engine.sampling.logits_processors import LogitsControls
from lensq.engine.sampling.sampler import SamplerOutput
from lensq.kernels.blocks import blocks_for

GPU_SHARE, GPU_LEAST_SPARE = 0.9, 2**29  # what is spare is for graphs and fragmentation
CPU_SHARE, CPU_MOST = 0.125, 0.5  # a host's memory has other users
CGROUP = Path("/sys/fs/cgroup")


def count_blocks(
    family: Family,
    encoder: Encoder,
    decoder: Decoder,
    runtime: RuntimeConfig,
    options: EngineOptions,
) -> int:
    """With the weights loaded, and room kept for the encoder cache and for the largest step."""
    block = block_values(decoder.config.cache_specs) * runtime.dtype.itemsize
    context = blocks_for(decoder.config.context)
    if options.kv_cache_bytes is not None:
        room: float = options.kv_cache_bytes
    elif runtime.device.type == "cuda":
        free = _free_device_bytes(family, encoder, decoder, runtime, options.encoder_cache_bytes)
        room = min(GPU_SHARE * free, free - GPU_LEAST_SPARE)
    else:
        free = int(options.memory_share * _free_host_bytes()) - options.encoder_cache_bytes
        free -= encoder_bytes(family, runtime)
        room = max(CPU_SHARE * free, min(CPU_MOST * free, context * block))
    return min(runtime.step_sequences * context, int(room // block))


def profile_run(family: Family, encoder: Encoder, decoder: Decoder, runtime: RuntimeConfig) -> int:
    """Run the encoder, the decoder and the sampler once, each at its largest.

    Returns the bytes of one row of the encoder's output.
    """
    device, sequences = runtime.device, runtime.step_rows
    tokens = max(runtime.step_tokens, sequences + 1)
    pixels = torch.from_numpy(family.image_processor.largest_crop().pixels)
    row = encoder([pixels.to(device) for _ in range(_pack_size(family, runtime))])[0][0].clone()
    levels = row.repeat(tokens, 1).view(tokens, -1, decoder.config.width)
    images = ImageRows(torch.arange(tokens, device=device), levels)
    caches = [levels.new_zeros(spec.shape(1)) for spec in decoder.config.cache_specs]
    # All but the last sequence are padding. The last has the other tokens, and reads one block.
    rest, text = tokens - sequences + 1, StepInputs.padding(tokens, 1, device)
    metadata = StepInputs.padding(sequences, blocks_for(rest), device).metadata
    metadata.query_starts[-1], metadata.context_lengths[-1] = tokens, rest
    metadata = replace(
        metadata, slots=text.metadata.slots, decodes=sequences - 1, longest_query=rest
    )
    logits = decoder.head(decoder(text.token_ids, text.positions, metadata, caches, images))
    costliest = Sampling(temperature=100, top_p=0.99, top_k=300, top_logprobs=20)
    controls = LogitsControls(b"\xff" * math.ceil(logits.shape[1] / 8), [0], {0: 1}, probes=[0])
    controlled = dict.fromkeys(range(sequences), controls)
    SamplerOutput(logits, [costliest] * sequences, [0.0] * sequences, controlled).read()
    return row.nbytes


def _free_device_bytes(
    family: Family, encoder: Encoder, decoder: Decoder, runtime: RuntimeConfig, cache_limit: int
) -> int:
    torch.cuda.reset_peak_memory_stats()
    try:
        row = profile_run(family, encoder, decoder, runtime)
    except torch.OutOfMemoryError:
        return 0
    peak = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    torch.cuda.empty_cache()
    # The encoder cache keeps a half-prefilled image even past its limit, and a step its own rows.
    cached = max(cache_limit, row * family.image_processor.largest_crop().length)
    return torch.cuda.mem_get_info()[0] - peak - cached - row * runtime.step_tokens


def encoder_bytes(family: Family, runtime: RuntimeConfig) -> int:
    """A bound on the encoder's peak, for a CPU, where a rehearsal could take many minutes."""
    tower, largest = family.tower, family.image_processor.largest_crop()
    # A crop may get an overview, which is as large as the table of positions at most.
    patches = largest.pixels.size // (3 * tower.patch**2) + tower.side**2
    values = 12 * tower.width + 4 * tower.inner
    per_patch = runtime.dtype.itemsize * values + 4 * (3 * tower.width + 6 * tower.patch**2)
    parallelism = runtime.kernels.parallelism * runtime.pack_bytes // (3 * tower.patch**2)
    return max(_pack_size(family, runtime) * patches, parallelism) * per_patch


def _pack_size(family: Family, runtime: RuntimeConfig) -> int:
    return math.ceil(runtime.pack_bytes / family.image_processor.largest_crop().pixels.nbytes)


def _free_host_bytes() -> int:
    import psutil  # a GPU host need not have it

    free: int = psutil.virtual_memory().available
    limit = CGROUP / "memory.max"
    if limit.is_file() and (text := limit.read_text().strip()).isdigit():
        return min(free, int(text) - psutil.Process().memory_info().rss)
    return free
