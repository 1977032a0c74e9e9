"""Choose the next tokens. A row's choice depends on its own logits and its own draw alone."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from lensq.engine.request import Sampling
from lensq.engine.steering import Steering, places_of, steer

LIKELY = 256  # top-p looks at this many tokens before it sorts the whole vocabulary
COLDEST = 1e-10  # lower temperatures would round to zero in float32


@dataclass(frozen=True)
class Choice:
    token_id: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()
    probed: Mapping[int, float] = field(default_factory=dict)  # log-probabilities of its probes
    probed_set: float = -math.inf


def choose(
    logits: Tensor,
    settings: list[Sampling],
    draws: list[float],
    steering: Mapping[int, Steering] | None = None,
) -> list[Choice | None]:
    """One choice for each row, given a uniform draw in [0, 1). None where logits overflowed."""
    steering = steering or {}
    tokens = _likeliest(logits)
    peaks = logits.gather(-1, tokens[:, None]).flatten()
    if rows := [n for n, x in steering.items() if x.bends and not settings[n].temperature]:
        tokens[rows] = _likeliest(_scores(logits, rows, settings, steering))
    if rows := [n for n, s in enumerate(settings) if s.temperature]:
        scores = _scores(logits, rows, settings, steering)
        tokens[rows] = _sample(scores, [settings[n] for n in rows], [draws[n] for n in rows])
    choices = [Choice(token_id) for token_id in tokens.tolist()]
    if wanted := {n: s.top_logprobs for n, s in enumerate(settings) if s.top_logprobs is not None}:
        rows = list(wanted)
        logprobs = logits[rows].float().log_softmax(dim=-1)
        chosen = logprobs.gather(-1, tokens[rows, None]).flatten().tolist()
        values, token_ids = (x.tolist() for x in logprobs.topk(max(wanted.values())))
        for n, (row, count) in enumerate(wanted.items()):
            top = tuple(zip(token_ids[n][:count], values[n][:count], strict=True))
            choices[row] = Choice(choices[row].token_id, chosen[n], top)
    if probing := {n: x for n, x in steering.items() if x.probes or x.probe_set}:
        probed = _probe(logits[list(probing)], list(probing.values()))
        for row, (each, together) in zip(probing, probed, strict=True):
            choices[row] = replace(choices[row], probed=each, probed_set=together)
    sound = map(math.isfinite, peaks.tolist())
    return [choice if ok else None for choice, ok in zip(choices, sound, strict=True)]


def _probe(logits: Tensor, steering: list[Steering]) -> list[tuple[dict[int, float], float]]:
    """For each row, the log-probabilities of its probes, and that of its whole set."""
    logprobs = logits.float().log_softmax(dim=-1)
    sums = torch.full_like(logprobs[:, 0], -math.inf)
    for tokens in {x.probe_set for x in steering if x.probe_set}:
        rows = [n for n, x in enumerate(steering) if x.probe_set is tokens]
        sums[rows] = logprobs[:, tokens.indices.to(logits.device)][rows].logsumexp(dim=-1)
    singles = logprobs[places_of([x.probes for x in steering], logits.device)]
    found = iter(torch.cat([singles, sums]).tolist())
    probed = [{token_id: next(found) for token_id in x.probes} for x in steering]
    return list(zip(probed, found, strict=True))


def _likeliest(scores: Tensor) -> Tensor:
    """The first of equals, and a NaN before all. On a CPU, only NumPy does this with SIMD."""
    if scores.is_cpu:
        return torch.from_numpy(scores.float().numpy().argmax(axis=-1))
    return scores.argmax(dim=-1)


def _scores(
    logits: Tensor, rows: list[int], settings: list[Sampling], steering: Mapping[int, Steering]
) -> Tensor:
    """A steered copy of some rows."""
    scores = logits.index_select(0, torch.tensor(rows, device=logits.device)).float()
    unbent = Steering()
    steer(scores, [settings[n] for n in rows], [steering.get(n, unbent) for n in rows])
    return scores


def _sample(scores: Tensor, settings: list[Sampling], draws: list[float]) -> Tensor:
    """Temperature, top-k, top-p and min-p, in that order.

    Each cut is a value, not a rank, so tokens that tie stay or go together in any order.
    """
    table = [
        (max(s.temperature, COLDEST), 1 if s.top_p is None else s.top_p, s.min_p or 0, draw)
        for s, draw in zip(settings, draws, strict=True)
    ]
    temperature, top_p, min_p, uniform = torch.tensor(table, device=scores.device).split(1, dim=-1)
    scores = (scores - scores.amax(dim=-1, keepdim=True)) / temperature
    if top_k := {n: k for n, s in enumerate(settings) if (k := s.top_k) and k < scores.shape[-1]}:
        rows, ranks = list(top_k), [k - 1 for k in top_k.values()]
        own = scores[rows]
        least = own.topk(max(ranks) + 1).values[range(len(rows)), ranks]
        scores[rows] = own.masked_fill_(own < least[:, None], -math.inf)
    weights = scores.softmax(dim=-1)
    if rows := [n for n, s in enumerate(settings) if s.top_p not in (None, 1)]:
        weights[rows] = _nucleus(weights[rows], top_p[rows])
    if any(s.min_p for s in settings):
        weights *= weights >= min_p * weights.amax(dim=-1, keepdim=True)
    return _draw(weights, uniform)


def _nucleus(weights: Tensor, top_p: Tensor) -> Tensor:
    """Keep the fewest likeliest tokens that together reach `top_p`."""
    ranked = weights.topk(min(LIKELY, weights.shape[-1])).values
    if (ranked.sum(dim=-1, keepdim=True) < top_p).any():
        ranked = weights.sort(descending=True).values
    last = (ranked.cumsum(dim=-1) < top_p).sum(dim=-1, keepdim=True)
    return weights * (weights >= ranked.gather(-1, last.clamp(max=ranked.shape[-1] - 1)))


def _draw(weights: Tensor, uniform: Tensor) -> Tensor:
    """Invert the running sum. The target is in (0, total], so a weight of 0 is never drawn."""
    running = weights.cumsum(dim=-1)
    target = (1 - uniform).clamp(min=1e-7) * running[:, -1:]
    return torch.searchsorted(running, target).flatten().clamp(max=weights.shape[-1] - 1)
