"""An answer in the making: its tokens so far, its random numbers and when it ends."""

import math
import random
from collections import deque
from dataclasses import replace
from typing import NamedTuple

from lensq.engine.core.sequence import Sequence
from lensq.engine.inputs.vocabulary import Vocabulary
from lensq.engine.outputs.detokenizer import Detokenizer
from lensq.engine.outputs.reasoning import Reasoning
from lensq.engine.outputs.repetition import is_looping
from lensq.engine.request import (
    Delta,
    LengthReason,
    Logprob,
    Request,
    RequestError,
    RequestOutput,
    TokenMask,
)
from lensq.engine.sampling.drafts import Drafter, Histories, as_text
from lensq.engine.sampling.logits_processors import LogitsControls, Penalties
from lensq.engine.sampling.sampler import SampledToken


class TokenBudget(NamedTuple):
    """How many tokens an answer may have, and what sets that limit."""

    tokens: int
    reason: LengthReason = "max_tokens"


class SequenceState:
    """One of a request's choices."""

    def __init__(
        self,
        sequence: Sequence,
        budget: TokenBudget,
        vocabulary: Vocabulary,
        index: int = 0,
        mask: TokenMask | None = None,
        constrained: bool = False,
        drafter: Drafter | None = None,
    ) -> None:
        """`constrained` says that labels follow the reasoning, as a mask's answer would."""
        request = sequence.request
        self.sequence, self.index = sequence, index
        self.sampling = sampling = request.sampling
        seed = f"{sampling.seed} {index}" if index else str(sampling.seed)
        # Drawn once per token, so the answer does not depend on chunking, preemption or retries.
        self._random = random.Random(None if sampling.seed is None else seed)
        self._draws = deque([self._random.random()])  # for the next token, and any after it
        self._budget, self._vocabulary, self._mask = budget, vocabulary, mask
        self._constrained = constrained or mask is not None
        self._penalties = Penalties(sampling, sequence.token_ids) if sampling.shifts else None
        self._token_ids: list[int] = []
        self._logprobs: list[Logprob] = []
        self._reasoning = Reasoning(request, vocabulary)
        self._detokenizer = Detokenizer(vocabulary, sampling.stop, sampling.skip_special_tokens)
        # Otherwise the text is made in one go, at the end.
        self._detokenizes_early = bool(sampling.stop or request.stream or request.prompt.thinking)
        self._told = 0, 0, 0  # how many pieces of text, logprobs and pieces of reasoning
        self._drafter = drafter
        self._allow_drafts()

    @property
    def draw(self) -> float:
        return self._draws[0]

    def controls(self) -> LogitsControls | None:
        """A mask applies to the answer alone. Reasoning is free, but may not end the turn."""
        reasoning = self._reasoning
        allowed = self._mask.allowed() if self._mask and not reasoning.inside else None
        controls = _controls_of(allowed, self._penalties)
        if not self._constrained or reasoning.over:
            return controls
        controls = controls or LogitsControls()
        barred = dict.fromkeys(self._vocabulary.end_tokens if reasoning.inside else (), -math.inf)
        return replace(controls, shifts=(controls.shifts or {}) | barred, probes=reasoning.framing)

    def after_drafts(self, drafts: list[int]) -> list[tuple[float, LogitsControls | None]]:
        """The draw and the controls for the token after each draft, as if that were accepted.

        The list ends early where a draft is known to be wrong by now, or would end the answer.
        """
        expected = self._drafter.guesses(len(drafts)) if self._drafter else []
        while drafts != expected[: len(drafts)]:
            drafts = drafts[:-1]
        masks = self._mask.ahead(drafts) if self._mask and drafts else [None] * len(drafts)
        following, penalties = [], self._penalties
        for depth, (draft, allowed) in enumerate(zip(drafts, masks, strict=False), 1):
            penalties = penalties and penalties.after(draft)
            if len(self._draws) == depth:
                self._draws.append(self._random.random())
            following.append((self._draws[depth], _controls_of(allowed, penalties)))
        return following

    @property
    def tokens_left(self) -> int:
        return self._budget.tokens - len(self._token_ids)

    def reasons(self, choice: SampledToken) -> bool:
        """For a constrained answer: whether this step's token comes before it."""
        return self._reasoning.inside or self._reasoning.likely_framing(choice.probed) is not None

    def extend(self, choice: SampledToken) -> RequestOutput | None:
        """Take the next token. Returns the answer if that was the last."""
        token_id, logprob, sampling = choice.token_id, choice.logprob, self.sampling
        if choice.probed and (framing := self._reasoning.likely_framing(choice.probed)) is not None:
            token_id, logprob = framing, None if logprob is None else choice.probed[framing]
        self._token_ids.append(token_id)
        self.sequence.token_ids.append(token_id)
        self._draws.append(self._random.random())
        self._draws.popleft()
        if self._drafter:
            self._drafter.take(token_id)
        if logprob is not None:
            self._logprobs.append(self._logprob(token_id, logprob, choice.top))
        if token_id in self._vocabulary.end_tokens and not sampling.ignore_eos:
            return self.answer(None)
        if self._penalties:
            self._penalties.count(token_id)
        if not self._reason_with(token_id) and self._answer_with(token_id):
            return self.answer(None)
        watched = sampling.stop_on_repetition and not sampling.ignore_eos
        if watched and is_looping(self._token_ids, self._vocabulary):
            return self.answer("repetition")
        return (
            self.answer(self._budget.reason)
            if len(self._token_ids) >= self._budget.tokens
            else None
        )

    def skip_ahead(self) -> RequestOutput | None:
        """Take the tokens that the mask leaves no choice about, unless their logits are wanted."""
        if self._mask and self._reasoning.over and self.sampling.top_logprobs is None:
            for token_id in self._mask.forced():
                if answer := self.extend(SampledToken(token_id)):
                    return answer
        return None

    def news(self) -> tuple[str, list[Logprob], str]:
        """The text, the logprobs and the reasoning that have come since the last call."""
        text, reasoning = self._detokenizer.pieces, self._reasoning.detokenizer.pieces
        told, self._told = self._told, (len(text), len(self._logprobs), len(reasoning))
        return "".join(text[told[0] :]), self._logprobs[told[1] :], "".join(reasoning[told[2] :])

    def answer(self, cut_off_by: LengthReason | None) -> RequestOutput:
        request = self.sequence.request
        self._detokenizer.add(() if self._detokenizes_early else self._token_ids, last=True)
        cut_off_by = None if self._detokenizer.stopped else cut_off_by
        return RequestOutput(
            id=request.id,
            text="".join(self._detokenizer.pieces),
            finish_reason="length" if cut_off_by else "stop",
            prompt_token_ids=request.prompt.token_ids,
            token_ids=self._token_ids,
            cached_tokens=self.sequence.cached_tokens or 0,
            logprobs=self._logprobs or None,
            length_reason=cut_off_by,
            reasoning=self._reasoning.finish(),
            prediction_tokens=self._drafter.finish() if self._drafter else None,
        )

    def _allow_drafts(self) -> None:
        """Drafts wait for a constrained answer to begin, since its controls change on the way."""
        if self._drafter and (self._reasoning.over or not self._constrained):
            self.sequence.propose = self._drafter.propose

    def _reason_with(self, token_id: int) -> bool:
        """False if the token belongs to the answer."""
        reasoning, was_inside = self._reasoning, self._reasoning.inside
        if reasoning.over:
            return False
        taken = reasoning.take(token_id)
        self._allow_drafts()
        if not taken:
            return False
        if was_inside and not (reasoning.inside or self._constrained):
            self._detokenizer.continue_from(reasoning.detokenizer)
        return True

    def _answer_with(self, token_id: int) -> bool:
        """True if the answer is complete."""
        if self._detokenizes_early:
            self._detokenizer.add([token_id])
        return bool(self._mask and self._mask.take(token_id)) or self._detokenizer.stopped

    def _logprob(
        self, token_id: int, value: float, top: tuple[tuple[int, float], ...] = ()
    ) -> Logprob:
        others = tuple(self._logprob(*entry) for entry in top)
        return Logprob(token_id, self._vocabulary.spell(token_id), value, others)


def _controls_of(allowed: bytes | None, penalties: Penalties | None) -> LogitsControls | None:
    if penalties:
        return LogitsControls(allowed, penalties.penalized, penalties.shifts)
    return LogitsControls(allowed) if allowed else None


class RequestState:
    """A request's choices. Each is a sequence, and they share the prompt's blocks."""

    def __init__(
        self,
        request: Request,
        budget: TokenBudget,
        vocabulary: Vocabulary,
        mask: TokenMask | None,
        histories: Histories | None,
    ) -> None:
        if unknown := [x for x, _ in request.sampling.logit_bias if not 0 <= x < vocabulary.size]:
            message = f"logit_bias names token {unknown[0]}, but the model has {vocabulary.size}"
            raise RequestError("invalid_request", message)
        self.branches: dict[Sequence, SequenceState] = {}
        # A benchmark that fixes the length would be flattered by what a model says past its end.
        history = histories.of(request) if histories and not request.sampling.ignore_eos else None
        prediction = as_text(request.prediction if history else ())
        for index in range(request.sampling.n):
            sequence, own = Sequence(request), mask.copy() if mask and index else mask
            drafter = history.drafter(prediction, budget.tokens) if history else None
            self.branches[sequence] = SequenceState(
                sequence, budget, vocabulary, index, own, drafter=drafter
            )
        self._answers: dict[int, RequestOutput] = {}
        self._serial = 0

    def extend(
        self, sequence: Sequence, choice: SampledToken, deltas: list[Delta]
    ) -> list[Sequence]:
        state = self.branches[sequence]
        if answer := state.extend(choice) or (not choice.drafted and state.skip_ahead()):
            self._answers[state.index] = answer
            del self.branches[sequence]
        if sequence.request.stream and any(news := state.news()):
            deltas.append(Delta(sequence.request.id, self._serial, state.index, *news))
            self._serial += 1
        return []

    def answer(self) -> RequestOutput:
        first, *others = (self._answers[index] for index in range(len(self._answers)))
        return replace(first, others=tuple(others)) if others else first
