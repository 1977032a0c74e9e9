"""What the GPU command checks. Each check returns what it found, or raises `CheckFailedError`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.peer import Peer
from benchmarks.timing import answer_all, start_engine
from benchmarks.workloads import WORKLOADS
from lensq.engine.checkpoint import Checkpoint
from lensq.engine.executor.runtime_config import RuntimeConfig
from lensq.engine.executor.self_check import EVERY_AWQ_TILE, check_for
from lensq.engine.models.family import family_of
from lensq.engine.options import EngineOptions
from lensq.engine.request import Message, Sampling
from lensq.engine.sampling.sampler import SamplerOutput
from lensq.kernels.check import Shapes

LONG = Shapes(
    awq_tokens=EVERY_AWQ_TILE.awq_tokens,
    segments=(1, 64, 729, 1024),
    sequences=((1, 1), (1, 2000), (1, 0), (1, 130), (2, 17), (300, 300), (200, 1100)),
    shared_prefixes=(
        (47, tuple(range(753, 900, 2))),
        (120, (1921, 2300)),
        (4, (65, 700)),
        (0, (130, 0)),
    ),
)
CROWD = 150  # enough sequences to fill a chip, so that decode attention is not split
TOLERANCE = 1e-3
SAMPLING = Sampling(max_tokens=6, top_logprobs=20, ignore_eos=True)


class CheckFailedError(Exception):
    pass


def check_kernels(checkpoint: Checkpoint, device: str) -> str:
    runtime = RuntimeConfig.choose(EngineOptions(device=device), checkpoint.stored_dtype)
    # With the matmul in 8 bits too, where this device has one.
    runtime.kernels.quantize = next(iter(runtime.kernels.quantizations), None)
    errors = check_for(family_of(checkpoint), checkpoint.awq_group, runtime, lengths=LONG)
    worst = max(errors, key=errors.__getitem__)
    return f"the kernels agree in {runtime.dtype}; the worst is {worst}, {errors[worst]:.1e}"


def check_engine(checkpoint: Checkpoint, device: str, jpegs: list[bytes]) -> str:
    """The default kernels and graphs against the reference kernels, in float32."""
    # Two in three share one of two long instructions, so that decodes are grouped.
    starts = ["", "a b " * 50, "c d " * 60]
    crowd = [[Message("user", [f"{starts[n % 3]}Question {n}"])] for n in range(CROWD)]
    conversations = crowd + _conversations(jpegs)  # the last end alone, in small padded graphs
    (ids, values), (expected_ids, expected) = (
        _best(checkpoint, conversations, device=device, dtype="float32", kernels=kernels)
        for kernels in ("auto", "reference")
    )
    agree = ids[..., 0] == expected_ids[..., 0]  # among so many, two tokens may tie
    error = float((values - expected)[_same_path(agree)].abs().max())
    found = (
        f"the engine has {agree.float().mean():.1%} of the reference's tokens, within {error:.1e}"
    )
    return _require(error <= TOLERANCE and float(agree.float().mean()) >= 0.98, found)


def check_against_transformers(checkpoint: Checkpoint, device: str, jpegs: list[bytes]) -> str:
    conversations = _conversations(jpegs)

    def theirs(dtype: torch.dtype) -> Tensor:
        peer = Peer(checkpoint.name, dtype, device)
        # cuDNN would round a float32 patch convolution to TF32.
        with torch.backends.cudnn.flags(enabled=False):
            return torch.stack([peer.logprobs(x, SAMPLING.max_tokens or 0) for x in conversations])

    exact, rounded = theirs(torch.float32), theirs(torch.bfloat16)
    ids, values = _best(checkpoint, conversations, device=device, dtype="float32")
    error = float((values - exact.gather(-1, ids)).abs().max())
    found = f"in float32, logprobs are within {error:.1e} of transformers'"
    _require(error <= TOLERANCE and ids[..., 0].equal(exact.argmax(dim=-1)), found)
    ids, values = _best(checkpoint, conversations, device=device, dtype="bfloat16")
    path = _same_path((ids[..., 0] == exact.argmax(-1)) & (rounded.argmax(-1) == exact.argmax(-1)))
    ours, peers = (
        (x - exact.gather(-1, ids))[path].abs().mean() for x in (values, rounded.gather(-1, ids))
    )
    found += f"; in bfloat16, lensq is {ours:.4f} from float32 and transformers {peers:.4f}"
    return _require(bool(ours <= peers), found)


def check_eight_bits(checkpoint: Checkpoint, device: str, jpegs: list[bytes]) -> str:
    """A whole model in 8 bits may stray from float32 only about as far as the reference's does."""
    kinds = RuntimeConfig.choose(EngineOptions(device=device)).kernels.quantizations
    if not kinds:
        return "this device has no 8-bit products to check"
    best = partial(_best, checkpoint, _conversations(jpegs), device=device)
    exact_ids, exact = best(dtype="float32")

    def error(kernels: str) -> float:
        ids, values = best(dtype="bfloat16", quantize=kinds[0], kernels=kernels)
        return float((values - exact)[_same_path(ids[..., 0] == exact_ids[..., 0])].abs().mean())

    ours, expected = error("auto"), error("reference")
    found = f"in {kinds[0]}, lensq is {ours:.4f} from float32 and its reference {expected:.4f}"
    return _require(ours <= 2 * expected, found)


def check_sampler(device: str) -> str:
    logits = torch.randn(64, 5000, generator=torch.Generator().manual_seed(0)) * 5
    settings = [Sampling(temperature=0.8, top_p=0.9), Sampling(temperature=1.0)] * 32
    draws = [(n + 0.5) / 64 for n in range(64)]
    ours, expected = (SamplerOutput(x, settings, draws).read() for x in (logits.to(device), logits))
    same = ours == expected
    return _require(same, f"sampled tokens {'equal' if same else 'differ from'} the CPU's")


def _conversations(jpegs: list[bytes]) -> list[list[Message]]:
    small = [WORKLOADS["caption"].conversation(jpeg) for jpeg in jpegs[1:]]
    return [*small, WORKLOADS["tiled"].conversation(jpegs[0])]


def _best(
    checkpoint: Checkpoint, conversations: list[list[Message]], **options: Any
) -> tuple[Tensor, Tensor]:
    """The likeliest tokens and their logprobs: [conversations, steps, 20]."""
    engine, input_processor = start_engine(
        checkpoint, kv_cache_bytes=2**30, step_tokens=1000, step_sequences=CROWD + 10, **options
    )
    answers = answer_all(engine, [input_processor.build(x) for x in conversations], SAMPLING)
    tops = [[token.top for token in answer.logprobs or ()] for answer in answers]
    ids = [[[x.token_id for x in top] for top in steps] for steps in tops]
    values = [[[x.logprob for x in top] for top in steps] for steps in tops]
    return torch.tensor(ids), torch.tensor(values)


def _same_path(agree: Tensor) -> Tensor:
    """The steps before which every token agreed."""
    return torch.nn.functional.pad(agree.long(), (1, -1), value=1).cumprod(dim=1).bool()


def _require(passed: bool, found: str) -> str:
    if not passed:
        raise CheckFailedError(found)
    return found
