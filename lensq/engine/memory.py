"""How many KV blocks there is room for."""

import math
from pathlib import Path

import torch

from lensq.engine.hardware import Hardware
from lensq.engine.models.decoder import Decoder
from lensq.engine.models.family import Encoder, View
from lensq.engine.request import Sampling
from lensq.engine.sampler import choose
from lensq.engine.step_inputs import StepInputs

GPU_SHARE = 0.9  # the rest is for graphs and fragmentation
CPU_SHARE = 0.125  # a host's memory has other users
CGROUP = Path("/sys/fs/cgroup")


def spare_bytes(hardware: Hardware, encoder: Encoder, decoder: Decoder, largest: View) -> int:
    """What the caches may take, with the weights loaded and room kept for the largest step."""
    if hardware.device.type == "cpu":
        return int(CPU_SHARE * _free_host_bytes())
    torch.cuda.empty_cache()
    rehearse(hardware, encoder, decoder, largest)  # torch's allocator keeps hold of the peak
    return int(GPU_SHARE * torch.cuda.mem_get_info(hardware.device)[0])


def rehearse(hardware: Hardware, encoder: Encoder, decoder: Decoder, largest: View) -> None:
    """Run the encoder, the decoder and the sampler once, each at its largest."""
    device, sequences = hardware.device, hardware.step_sequences
    view = torch.from_numpy(largest.pixels).to(device)
    encoder([view] * max(1, hardware.pack_bytes // largest.pixels.nbytes))
    cache = torch.empty(decoder.config.cache_shape(1), dtype=hardware.dtype, device=device)
    inputs = StepInputs.padding(max(hardware.step_tokens, sequences), 1, device)
    logits = decoder.forward(decoder.embed(inputs.token_ids), inputs.positions, cache, inputs.pages)
    costliest = Sampling(temperature=100, top_p=0.99, top_logprobs=20)
    choose(logits[:sequences], [costliest] * sequences, [0.0] * sequences)


def block_bytes(decoder: Decoder, dtype: torch.dtype) -> int:
    return math.prod(decoder.config.cache_shape(1)) * dtype.itemsize


def _free_host_bytes() -> int:
    import psutil  # a GPU host need not have it

    free: int = psutil.virtual_memory().available
    limit = CGROUP / "memory.max"
    if limit.is_file() and (text := limit.read_text().strip()).isdigit():
        return min(free, int(text) - psutil.Process().memory_info().rss)
    return free
