"""Guess an answer's next tokens with no model: find its last tokens elsewhere, and read on.

Every guess is scored when the true token comes, whether or not it was drafted. So the chance that a
draft will be accepted is known without computing any that is unlikely.

Texts here are strings with one character for each token, which Python searches quickly.
"""

from collections import OrderedDict
from collections.abc import Iterable

from lensq.engine.request import Request

MOST_DRAFTS = 8  # for a sequence in one step
LEAST_CHANCE = 0.25  # however empty the step is
HISTORIES, HISTORY_TOKENS = 256, 4096
SEARCHED = (1, 2, 4, 8)  # lengths of the ending that is looked for
NEAR = 8  # tokens; a match this soon after the last place in the prediction counts as a long one
PRIOR_GUESSES, RECENT_GUESSES = 3, 32  # what the first estimate counts for, and the most that count
LEAST_RATE, TOKEN_SLOTS = 0.001, 1024
# Where answers to a prompt seldom have a draft accepted, only one in so many is searched.
LEAST_GAIN, PROBE_EVERY = 0.02, 8

PREDICTION, OWN, OTHERS = range(3)
# For each of these sources: the first estimate that a match of 1, 2, ... tokens goes on.
_PRIORS = (
    (0.4, 0.6, 0.7, 0.8, 0.85, 0.9, 0.9, 0.9),
    (0.15, 0.3, 0.45, 0.55, 0.6, 0.65, 0.7, 0.8),
    (0.15, 0.3, 0.45, 0.55, 0.6, 0.65, 0.7, 0.8),
)
_LONGEST = len(_PRIORS[0])


def as_text(token_ids: Iterable[int]) -> str:
    return "".join(map(chr, token_ids))


class Acceptance:
    """The chance that a guess from one source is right.

    It is the rate for the match's length, scaled by how guesses have fared after the same token. A
    page's coordinates, say, follow long matches and are still never guessed.
    """

    def __init__(self, priors: tuple[float, ...]) -> None:
        self._rates, self._counts = [*priors], [PRIOR_GUESSES] * len(priors)
        # By the token before, hashed: how many guesses were right, and were expected to be.
        self._right, self._expected = [1.0] * TOKEN_SLOTS, [1.0] * TOKEN_SLOTS

    def rate(self, matched: int) -> float:
        return self._rates[min(matched, _LONGEST) - 1]

    def chance(self, matched: int, before: int) -> float:
        slot = before % TOKEN_SLOTS
        return min(self.rate(matched) * self._right[slot] / self._expected[slot], 1)

    def score(self, matched: int, before: int, right: bool) -> None:
        index, slot, kept = min(matched, _LONGEST) - 1, before % TOKEN_SLOTS, 1 - 1 / RECENT_GUESSES
        self._right[slot] = kept * self._right[slot] + right
        self._expected[slot] = kept * self._expected[slot] + self._rates[index]
        self._counts[index] = min(self._counts[index] + 1, RECENT_GUESSES)
        self._rates[index] += (max(right, LEAST_RATE) - self._rates[index]) / self._counts[index]


class History:
    """What one tenant's answers to one prompt have in common."""

    def __init__(self) -> None:
        self.text = ""  # the latest answers, newest first
        self.acceptance = [Acceptance(priors) for priors in _PRIORS]
        self.gain = 10 * LEAST_GAIN  # the share of their tokens that were drafts
        self._answers = 0

    def drafter(self, prediction: str, budget: int) -> "Drafter | None":
        self._answers += 1
        worthwhile = prediction or self.gain > LEAST_GAIN or self._answers % PROBE_EVERY == 0
        return Drafter(prediction, self, budget) if worthwhile else None


class Histories:
    def __init__(self) -> None:
        self._recent = OrderedDict[tuple[str, int], History]()

    def of(self, request: Request) -> History:
        """Prompts count as one if they agree before their first image and after their last."""
        token_ids, spans = request.prompt.token_ids, request.prompt.spans
        words = token_ids[: spans[0].start] + token_ids[spans[-1].end :] if spans else token_ids
        key = request.tenant, hash(tuple(words))
        self._recent[key] = history = self._recent.pop(key, None) or History()
        if len(self._recent) > HISTORIES:
            self._recent.popitem(last=False)
        return history


class Drafter:
    """Follows one answer of at most `budget` tokens."""

    def __init__(self, prediction: str, history: History, budget: int) -> None:
        self._history, self._budget = history, budget
        self._texts = [prediction, "", history.text]
        # The next token is guessed to be this one of this source, after a match of this length.
        self._source, self._at, self._matched = (PREDICTION if prediction else OTHERS), 0, 2
        self._last = 0
        self._resume = 0  # in the prediction, after the last long match
        self._drafted_until = self._drafts_accepted = self._predicted = 0

    def propose(self, ahead: int, least_chance: float) -> list[int]:
        """Drafts to follow `ahead` tokens that are not known yet, and are guessed likewise."""
        known, acceptance = len(self._texts[OWN]), self._history.acceptance[self._source]
        guesses = self.guesses(min(ahead + MOST_DRAFTS, self._budget - known - 1))
        chance, before = 1.0, self._last
        for count, guess in enumerate(guesses):
            chance *= acceptance.chance(self._matched + count, before)
            if chance < least_chance or chance < LEAST_CHANCE:
                del guesses[count:]
                break
            before = guess
        if len(guesses) > ahead:
            self._drafted_until = known + len(guesses)
        return guesses[ahead:]

    def guesses(self, count: int) -> list[int]:
        """At the tokens after the last one that was taken."""
        text = self._texts[self._source] if self._matched else ""
        return [*map(ord, text[self._at : self._at + count])]

    def take(self, token_id: int) -> None:
        token, texts = chr(token_id), self._texts
        before, self._last = self._last, token_id
        texts[OWN] += token
        if self._matched and (guess := texts[self._source][self._at : self._at + 1]):
            self._history.acceptance[self._source].score(self._matched, before, guess == token)
            if guess == token:
                self._advance()
                return
        self._drafted_until = 0
        self._search()

    def finish(self) -> tuple[int, int] | None:
        """If there is a prediction: how many of its tokens the answer followed, and the rest."""
        history, (prediction, own, _) = self._history, self._texts
        history.text = (own + history.text)[:HISTORY_TOKENS]
        if own:
            history.gain += (self._drafts_accepted / len(own) - history.gain) / 4
        followed = min(self._predicted, len(prediction))
        return (followed, len(prediction) - followed) if prediction else None

    def _advance(self) -> None:
        self._at, self._matched = self._at + 1, self._matched + 1
        self._drafts_accepted += len(self._texts[OWN]) <= self._drafted_until
        if self._source == PREDICTION:
            self._predicted += 1
            if self._matched > 2:
                self._resume = self._at
        elif self._texts[PREDICTION] and self._matched <= _LONGEST:
            self._search()  # the prediction may be the better guide by now

    def _search(self) -> None:
        """Take the match of the answer's ending that is likeliest to go on."""
        own, best, self._matched = self._texts[OWN], 0.0, 0
        for source, text in enumerate(self._texts):
            for length in SEARCHED:
                if length > len(own) or (found := self._find(source, text, own[-length:])) < 0:
                    break
                near = source == PREDICTION and 0 <= found + length - self._resume <= NEAR
                matched = max(length, 4) if near else length
                if (chance := self._history.acceptance[source].rate(matched)) > best:
                    best, self._source = chance, source
                    self._at, self._matched = found + length, matched

    def _find(self, source: int, text: str, ending: str) -> int:
        """The latest match in an answer, and the one nearest the last place in a prediction."""
        if source != PREDICTION:
            return text.rfind(ending, 0, -1) if source == OWN else text.find(ending)
        found = text.find(ending, max(self._resume - len(ending), 0))
        return found if found >= 0 else text.rfind(ending)
