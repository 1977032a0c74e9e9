"""An answer in the making: its tokens so far, its random numbers and when it ends."""

import random

from tokenizers.decoders import DecodeStream

from lensq.engine.request import Answer, Logprob
from lensq.engine.sampler import Choice
from lensq.engine.sequence import Sequence
from lensq.engine.vocabulary import Vocabulary


class Reply:
    def __init__(self, sequence: Sequence, max_tokens: int, vocabulary: Vocabulary) -> None:
        self.sequence = sequence
        self.sampling = sampling = sequence.request.sampling
        # Drawn once per token, so the answer does not depend on chunking, preemption or retries.
        self._random = random.Random(None if sampling.seed is None else str(sampling.seed))
        self.draw = self._random.random()
        self._max_tokens, self._vocabulary = max_tokens, vocabulary
        self._choices: list[Choice] = []
        self._stream = DecodeStream(skip_special_tokens=True)
        self._recent_text = ""

    def extend(self, choice: Choice) -> Answer | None:
        """Take the next token. Returns the answer if that was the last."""
        self._choices.append(choice)
        self.sequence.token_ids.append(choice.token_id)
        self.draw = self._random.random()
        ended = choice.token_id in self._vocabulary.end_tokens and not self.sampling.ignore_eos
        if ended or self._meets_stop(choice.token_id) or len(self._choices) == self._max_tokens:
            return self._answer(ended)
        return None

    def _meets_stop(self, token_id: int) -> bool:
        if not (stops := self.sampling.stop):
            return False
        text = self._recent_text + (self._stream.step(self._vocabulary.tokenizer, token_id) or "")
        self._recent_text = text[-max(map(len, stops)) :]
        return any(stop in text for stop in stops)

    def _answer(self, ended: bool) -> Answer:
        request = self.sequence.request
        token_ids = [choice.token_id for choice in self._choices]
        spoken = token_ids[:-1] if ended else token_ids
        text = self._vocabulary.tokenizer.decode(spoken, skip_special_tokens=True)
        cuts = [text.index(stop) for stop in self.sampling.stop if stop in text]
        logprobs = [
            self._logprob(choice.token_id, choice.logprob, choice.top)
            for choice in self._choices
            if choice.logprob is not None
        ]
        return Answer(
            id=request.id,
            text=text[: min(cuts, default=None)],
            finish_reason="stop" if ended or cuts else "length",
            prompt_token_ids=request.prompt.token_ids,
            token_ids=token_ids,
            cached_tokens=self.sequence.cached_tokens or 0,
            logprobs=logprobs or None,
        )

    def _logprob(
        self, token_id: int, value: float, top: tuple[tuple[int, float], ...] = ()
    ) -> Logprob:
        others = tuple(self._logprob(*entry) for entry in top)
        return Logprob(token_id, self._vocabulary.spell(token_id), value, others)
