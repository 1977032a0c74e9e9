"""An answer in the making: its tokens so far, its random numbers and when it ends."""

import random
from dataclasses import replace

from lensq.engine.repetition import is_looping
from lensq.engine.request import Answer, Delta, Logprob, Request, RequestError, TokenMask
from lensq.engine.sampler import Choice
from lensq.engine.sequence import Sequence
from lensq.engine.steering import Penalties, Steering
from lensq.engine.transcript import Transcript
from lensq.engine.vocabulary import Vocabulary


class Reply:
    """One of a request's choices."""

    def __init__(
        self,
        sequence: Sequence,
        max_tokens: int,
        vocabulary: Vocabulary,
        index: int = 0,
        mask: TokenMask | None = None,
    ) -> None:
        self.sequence, self.index = sequence, index
        self.sampling = sampling = sequence.request.sampling
        seed = f"{sampling.seed} {index}" if index else str(sampling.seed)
        # Drawn once per token, so the answer does not depend on chunking, preemption or retries.
        self._random = random.Random(None if sampling.seed is None else seed)
        self.draw = self._random.random()
        self._max_tokens, self._vocabulary, self._mask = max_tokens, vocabulary, mask
        self._penalties = Penalties(sampling, sequence.token_ids) if sampling.shifts else None
        self._token_ids: list[int] = []
        self._logprobs: list[Logprob] = []
        self._transcript = Transcript(vocabulary, sampling.stop)
        self._transcribes = bool(sampling.stop or sequence.request.stream)  # else only at the end
        self._told = 0, 0  # how many pieces of text, and how many logprobs

    def steering(self) -> Steering | None:
        allowed = self._mask.allowed() if self._mask else None
        if self._penalties:
            return Steering(allowed, self._penalties.damped, self._penalties.shifts)
        return Steering(allowed) if allowed else None

    def extend(self, choice: Choice) -> Answer | None:
        """Take the next token. Returns the answer if that was the last."""
        token_id, sampling = choice.token_id, self.sampling
        self._token_ids.append(token_id)
        self.sequence.token_ids.append(token_id)
        self.draw = self._random.random()
        if choice.logprob is not None:
            self._logprobs.append(self._logprob(token_id, choice.logprob, choice.top))
        if token_id in self._vocabulary.end_tokens and not sampling.ignore_eos:
            return self._answer(complete=True)
        if self._transcribes:
            self._transcript.add([token_id])
        if self._penalties:
            self._penalties.count(token_id)
        if (self._mask and self._mask.take(token_id)) or self._transcript.stopped:
            return self._answer(complete=True)
        watched = sampling.stop_on_repetition and not sampling.ignore_eos
        if watched and is_looping(self._token_ids, self._vocabulary):
            return replace(self._answer(complete=False), length_reason="repetition")
        return self._answer(complete=False) if len(self._token_ids) == self._max_tokens else None

    def skip_ahead(self) -> Answer | None:
        """Take the tokens that the mask leaves no choice about, unless their logits are wanted."""
        if self._mask and self.sampling.top_logprobs is None:
            for token_id in self._mask.forced():
                if answer := self.extend(Choice(token_id)):
                    return answer
        return None

    def news(self) -> tuple[str, list[Logprob]]:
        """The text and the logprobs that have come since the last call."""
        pieces, (told_pieces, told_logprobs) = self._transcript.pieces, self._told
        self._told = len(pieces), len(self._logprobs)
        return "".join(pieces[told_pieces:]), self._logprobs[told_logprobs:]

    def _answer(self, complete: bool) -> Answer:
        request = self.sequence.request
        self._transcript.add(() if self._transcribes else self._token_ids, last=True)
        return Answer(
            id=request.id,
            text="".join(self._transcript.pieces),
            finish_reason="stop" if complete or self._transcript.stopped else "length",
            prompt_token_ids=request.prompt.token_ids,
            token_ids=self._token_ids,
            cached_tokens=self.sequence.cached_tokens or 0,
            logprobs=self._logprobs or None,
            length_reason=None if complete or self._transcript.stopped else "max_tokens",
        )

    def _logprob(
        self, token_id: int, value: float, top: tuple[tuple[int, float], ...] = ()
    ) -> Logprob:
        others = tuple(self._logprob(*entry) for entry in top)
        return Logprob(token_id, self._vocabulary.spell(token_id), value, others)


class Replies:
    """A request's choices. Each is a sequence, and they share the prompt's blocks."""

    def __init__(
        self,
        request: Request,
        max_tokens: int,
        vocabulary: Vocabulary,
        mask: TokenMask | None,
        skips_ahead: bool,
    ) -> None:
        if unknown := [x for x, _ in request.sampling.logit_bias if not 0 <= x < vocabulary.size]:
            message = f"logit_bias names token {unknown[0]}, but the model has {vocabulary.size}"
            raise RequestError("invalid_request", message)
        self.branches: dict[Sequence, Reply] = {}
        for index in range(request.sampling.n):
            sequence, own = Sequence(request), mask.copy() if mask and index else mask
            self.branches[sequence] = Reply(sequence, max_tokens, vocabulary, index, own)
        self._skips_ahead = skips_ahead and mask is not None
        self._answers: dict[int, Answer] = {}
        self._serial = 0

    def extend(self, sequence: Sequence, choice: Choice, deltas: list[Delta]) -> list[Sequence]:
        reply = self.branches[sequence]
        if answer := reply.extend(choice) or (self._skips_ahead and reply.skip_ahead()):
            self._answers[reply.index] = answer
            del self.branches[sequence]
        if sequence.request.stream and any(news := reply.news()):
            deltas.append(Delta(sequence.request.id, self._serial, reply.index, *news))
            self._serial += 1
        return []

    def answer(self) -> Answer:
        first, *others = (self._answers[index] for index in range(len(self._answers)))
        return replace(first, others=tuple(others)) if others else first
