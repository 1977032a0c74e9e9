"""Choose the next tokens. A row's choice depends on its own logits and its own draw alone."""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor

from lensq.engine.request import Sampling
from lensq.engine.sampling.logits_processors import LogitsControls, indices_of, process_logits
from lensq.kernels.transfers import Download, upload

LIKELY = 256  # top-p looks at this many tokens before it sorts the whole vocabulary
SORTED_ROWS = 64  # at a time, since sorting takes several times the memory of its input
COLDEST = 1e-10  # lower temperatures would round to zero in float32


class SampledToken(NamedTuple):
    token_id: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()
    probed: Mapping[int, float] = MappingProxyType({})  # log-probabilities of its probes
    probed_set: float = -math.inf
    drafted: bool = False  # it confirms a draft, so the next token has been chosen too


class SamplerOutput:
    """One choice for each row, given a uniform draw in [0, 1).

    They are made on the device, and `token_ids` can feed the next step before `read` is called.
    """

    def __init__(
        self,
        logits: Tensor,
        settings: list[Sampling],
        draws: list[float],
        controls: Mapping[int, LogitsControls] | None = None,
    ) -> None:
        controls, device = controls or {}, logits.device
        self.token_ids = tokens = _likeliest(logits)
        found = {"tokens": tokens, "peaks": logits.gather(-1, tokens[:, None]).flatten()}
        if rows := [
            n for n, x in controls.items() if x.changes_logits and not settings[n].temperature
        ]:
            tokens[upload(rows, device)] = _likeliest(_scores(logits, rows, settings, controls))
        if rows := [n for n, s in enumerate(settings) if s.temperature]:
            own, own_draws = [settings[n] for n in rows], [draws[n] for n in rows]
            drawn = _sample(_scores(logits, rows, settings, controls), own, own_draws)
            tokens[upload(rows, device)] = drawn
        self._tops = {n: k for n, s in enumerate(settings) if (k := s.top_logprobs) is not None}
        if self._tops:
            index = upload(list(self._tops), device)
            logprobs = logits[index].float().log_softmax(dim=-1)
            found["chosen"] = logprobs.gather(-1, tokens[index, None]).flatten()
            found["top"], found["top_ids"] = logprobs.topk(max(self._tops.values()))
        self._probing = {n: x for n, x in controls.items() if x.probes or x.probe_set}
        if self._probing:
            own_logits = logits[upload(list(self._probing), device)]
            found["probes"], found["sets"] = _probe(own_logits, list(self._probing.values()))
        self._download = Download(found)

    def read(self) -> list[SampledToken | None]:
        """Waits for the device. None where logits overflowed."""
        found = self._download.wait()
        choices = list(map(SampledToken, found["tokens"]))
        for n, (row, count) in enumerate(self._tops.items()):
            top = tuple(zip(found["top_ids"][n][:count], found["top"][n][:count], strict=True))
            choices[row] = SampledToken(choices[row].token_id, found["chosen"][n], top)
        probes = iter(found.get("probes", ()))
        for n, (row, controls) in enumerate(self._probing.items()):
            probed = {token_id: next(probes) for token_id in controls.probes}
            choices[row] = choices[row]._replace(probed=probed, probed_set=found["sets"][n])
        sound = map(math.isfinite, found["peaks"])
        return [choice if ok else None for choice, ok in zip(choices, sound, strict=True)]


def _probe(logits: Tensor, controls: list[LogitsControls]) -> tuple[Tensor, Tensor]:
    """The log-probabilities of all rows' probes in turn, and that of each row's whole set."""
    logprobs, device = logits.float().log_softmax(dim=-1), logits.device
    sums = torch.full_like(logprobs[:, 0], -math.inf)
    for tokens in {x.probe_set for x in controls if x.probe_set}:
        rows = upload([n for n, x in enumerate(controls) if x.probe_set is tokens], device)
        sums[rows] = logprobs[:, upload(tokens.indices, device)][rows].logsumexp(dim=-1)
    return logprobs[indices_of([x.probes for x in controls], device)], sums


def _likeliest(scores: Tensor) -> Tensor:
    """The first of equals, and a NaN before all. On a CPU, only NumPy does this with SIMD."""
    if scores.is_cpu:
        return torch.from_numpy(scores.float().numpy().argmax(axis=-1))
    return scores.argmax(dim=-1)


def _scores(
    logits: Tensor,
    rows: list[int],
    settings: list[Sampling],
    controls: Mapping[int, LogitsControls],
) -> Tensor:
    """A steered copy of some rows."""
    scores = logits.index_select(0, upload(rows, logits.device)).float()
    unchanged = LogitsControls()
    process_logits(scores, [settings[n] for n in rows], [controls.get(n, unchanged) for n in rows])
    return scores


def _sample(scores: Tensor, settings: list[Sampling], draws: list[float]) -> Tensor:
    """Temperature, top-k, top-p and min-p, in that order.

    Each cut is a value, not a rank, so tokens that tie stay or go together in any order.
    """
    table = [
        (max(s.temperature, COLDEST), 1 if s.top_p is None else s.top_p, s.min_p or 0, draw)
        for s, draw in zip(settings, draws, strict=True)
    ]
    device = scores.device
    temperature, top_p, min_p, uniform = upload(table, device).split(1, dim=-1)
    scores.sub_(scores.amax(dim=-1, keepdim=True)).div_(temperature)
    if top_k := {n: k for n, s in enumerate(settings) if (k := s.top_k) and k < scores.shape[-1]}:
        index, counts = upload([list(top_k), list(top_k.values())], device)
        own = scores[index]
        least = own.topk(max(top_k.values())).values.gather(-1, counts[:, None] - 1)
        scores[index] = own.masked_fill_(own < least, -math.inf)
        del own
    weights = scores.softmax(dim=-1)
    del scores  # each of these is a float for every token of every row
    if rows := [n for n, s in enumerate(settings) if s.top_p not in (None, 1)]:
        index = upload(rows, device)
        few = all(top_k.get(n, math.inf) <= LIKELY for n in rows)
        weights[index] = _nucleus(weights[index], top_p[index], few)
    if any(s.min_p for s in settings):
        weights *= weights >= min_p * weights.amax(dim=-1, keepdim=True)
    return _draw(weights, uniform)


def _nucleus(weights: Tensor, top_p: Tensor, few: bool) -> Tensor:
    """Keep the fewest likeliest tokens that together reach `top_p`.

    `few` says that top-k has left at most `LIKELY`. Otherwise a GPU sorts all tokens, since asking
    whether that is needed would make the host wait.
    """
    if few or weights.is_cpu:
        ranked = weights.topk(min(LIKELY, weights.shape[-1])).values
        if few or (ranked.sum(dim=-1, keepdim=True) >= top_p).all():
            return weights * (weights >= _cut(ranked, top_p))
    slices = zip(weights.split(SORTED_ROWS), top_p.split(SORTED_ROWS), strict=True)
    cuts = [_cut(rows.sort(descending=True).values, own) for rows, own in slices]
    return weights.masked_fill_(weights < torch.cat(cuts), 0)


def _cut(ranked: Tensor, top_p: Tensor) -> Tensor:
    last = (ranked.cumsum(dim=-1) < top_p).sum(dim=-1, keepdim=True)
    return ranked.gather(-1, last.clamp(max=ranked.shape[-1] - 1))


def _draw(weights: Tensor, uniform: Tensor) -> Tensor:
    """Invert the running sum. The target is in (0, total], so a weight of 0 is never drawn."""
    # CUDA sums a lone row by another method, whose rounding varies from run to run.
    rows = len(weights) if weights.is_cpu else max(2, len(weights))
    running = weights.expand(rows, -1).cumsum(dim=-1)[: len(weights)]
    target = (1 - uniform).clamp(min=1e-7) * running[:, -1:]
    return torch.searchsorted(running, target).flatten().clamp(max=weights.shape[-1] - 1)
