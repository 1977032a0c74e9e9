"""Separate a thinking model's reasoning from its answer.

Reasoning stands between `<think>` and `</think>`. The chat template or the model writes the first
marker, and the model writes the second, followed by a blank line.
"""

import math
from collections.abc import Mapping

from lensq.engine.inputs.vocabulary import Vocabulary
from lensq.engine.outputs.detokenizer import Detokenizer
from lensq.engine.request import THINK_CLOSE, THINK_OPEN, Request

MOST_GAP_TOKENS = 2  # of white space between the reasoning and the answer


class Reasoning:
    """Reads one choice's tokens until its answer begins."""

    def __init__(self, request: Request, vocabulary: Vocabulary) -> None:
        self.inside = request.prompt.thinking == "begun"
        self.detokenizer = Detokenizer(vocabulary, (THINK_CLOSE,))
        self._vocabulary = vocabulary
        opener = vocabulary.tokenizer.token_to_id(THINK_OPEN)
        # Outside the reasoning, these tokens may come next without being part of the answer.
        optional = request.prompt.thinking == "optional"
        self.framing: list[int] = [opener] if optional and opener is not None else []
        self._gap_left = MOST_GAP_TOKENS

    @property
    def over(self) -> bool:
        return not (self.inside or self.framing)

    def likely_framing(self, logprobs: Mapping[int, float]) -> int | None:
        """A schema or labels would bar these tokens, so one is taken if it is over 50% likely."""
        return next((x for x in self.framing if logprobs[x] > math.log(0.5)), None)

    def take(self, token_id: int) -> bool:
        """False if the token is the first of the answer."""
        if self.inside:
            self.detokenizer.add([token_id])
            if self.detokenizer.stopped:
                self.inside, self.framing = False, self._vocabulary.line_breaks
            return True
        if token_id not in self.framing:
            self.framing = []
            return False
        if self.detokenizer.stopped:
            self._gap_left -= 1
            self.framing = self.framing if self._gap_left else []
        else:
            self.inside, self.framing = True, []
        return True

    def finish(self) -> str | None:
        """All of the reasoning, or None if there was none."""
        self.detokenizer.add((), last=True)
        return "".join(self.detokenizer.pieces) or None
