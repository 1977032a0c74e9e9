"""An answer's text, released as soon as no later token can change it."""

import codecs
from collections.abc import Iterable

from lensq.engine.inputs.vocabulary import Vocabulary


class Detokenizer:
    """Holds back only an unfinished character, and what may be the start of a stop string."""

    def __init__(
        self, vocabulary: Vocabulary, stops: tuple[str, ...], skip_special: bool = False
    ) -> None:
        self.pieces: list[str] = []
        self.stopped = False
        self._vocabulary, self._stops = vocabulary, stops
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._droppable = b" " if vocabulary.drops_first_space else b""
        self._held, self._skip_special = "", skip_special

    def continue_from(self, earlier: "Detokenizer") -> None:
        """Begin with what followed the other's stop string within the same token."""
        self._held = earlier._held.removeprefix(earlier._stops[0]).lstrip()

    def add(self, token_ids: Iterable[int], last: bool = False) -> None:
        if self.stopped:
            return
        if data := self._vocabulary.say(token_ids, self._skip_special):
            data, self._droppable = data.removeprefix(self._droppable), b""
        text = self._held + self._decoder.decode(data, last)
        cuts = [text.index(stop) for stop in self._stops if stop in text]
        self.stopped = bool(cuts)
        end = min(cuts, default=len(text)) if cuts or last else self._sure_part(text)
        self.pieces.append(text[:end])
        self._held = text[end:]

    def _sure_part(self, text: str) -> int:
        for start in range(len(text) if self._stops else 0):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)
