"""Choose the next tokens. A row's choice depends on its own logits and its own draw alone."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lensq.engine.request import Sampling

LIKELY = 256  # top-p looks at this many tokens before it sorts the whole vocabulary
COLDEST = 1e-10  # lower temperatures would round to zero in float32


@dataclass(frozen=True)
class Choice:
    token_id: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()


def choose(logits: Tensor, settings: list[Sampling], draws: list[float]) -> list[Choice | None]:
    """One choice for each row, given a uniform draw in [0, 1). None where logits overflowed."""
    peaks, tokens = logits.max(dim=-1)
    for nucleus in (False, True):
        rows = [n for n, s in enumerate(settings) if s.temperature and (s.top_p < 1) == nucleus]
        if rows:
            table = [(max(settings[n].temperature, COLDEST), settings[n].top_p) for n in rows]
            temperature, top_p = torch.tensor(table, device=logits.device).split(1, dim=-1)
            uniform = torch.tensor([[draws[n]] for n in rows], device=logits.device)
            weights = ((logits[rows].float() - peaks[rows, None]) / temperature).softmax(dim=-1)
            tokens[rows] = _nucleus(weights, top_p, uniform) if nucleus else _draw(weights, uniform)
    choices = [Choice(token_id) for token_id in tokens.tolist()]
    if wanted := {n: s.top_logprobs for n, s in enumerate(settings) if s.top_logprobs is not None}:
        rows = list(wanted)
        logprobs = logits[rows].float().log_softmax(dim=-1)
        own = logprobs.gather(-1, tokens[rows, None]).flatten().tolist()
        values, token_ids = (x.tolist() for x in logprobs.topk(max(wanted.values())))
        for n, (row, count) in enumerate(wanted.items()):
            top = tuple(zip(token_ids[n][:count], values[n][:count], strict=True))
            choices[row] = Choice(choices[row].token_id, own[n], top)
    sound = map(math.isfinite, peaks.tolist())
    return [choice if ok else None for choice, ok in zip(choices, sound, strict=True)]


def _nucleus(weights: Tensor, top_p: Tensor, uniform: Tensor) -> Tensor:
    """Draw from the fewest likeliest tokens that together reach `top_p`."""
    ranked = weights.topk(min(LIKELY, weights.shape[-1])).values
    if (ranked.sum(dim=-1, keepdim=True) < top_p).any():
        ranked = weights.sort(descending=True).values
    # The cut is a value, not a rank, so tokens that tie stay or go together in any order.
    last = (ranked.cumsum(dim=-1) < top_p).sum(dim=-1, keepdim=True)
    least = ranked.gather(-1, last.clamp(max=ranked.shape[-1] - 1))
    return _draw(weights * (weights >= least), uniform)


def _draw(weights: Tensor, uniform: Tensor) -> Tensor:
    """Invert the running sum. The target is in (0, total], so a weight of 0 is never drawn."""
    running = weights.cumsum(dim=-1)
    target = (1 - uniform).clamp(min=1e-7) * running[:, -1:]
    return torch.searchsorted(running, target).flatten().clamp(max=weights.shape[-1] - 1)
