"""Tell a model that is stuck in a loop from one that copies something repetitive."""

import re

from lensq.engine.inputs.vocabulary import Vocabulary

CHECK_EVERY = 32  # tokens
LONGEST_CYCLE = 512
SHORTEST_LOOP = 256
_TAIL = 192  # recurs within any loop, one cycle earlier

_TABLE_MARK = re.compile(r"[|<{\[&\t]")
_WORD = re.compile(r"[\u3040-\u9fff]{2}|[^\W\d_]{2,}")  # Chinese and Japanese have no spaces


def is_looping(token_ids: list[int], vocabulary: Vocabulary) -> bool:
    """Whether an answer ends in more copies of one cycle than a real page would hold."""
    if len(token_ids) < SHORTEST_LOOP or len(token_ids) % CHECK_EVERY:
        return False
    recent = "".join(map(chr, token_ids[-_TAIL - LONGEST_CYCLE :]))
    if (earlier := recent.rfind(recent[-_TAIL:], 0, -1)) < 0:
        return False
    cycle = len(recent) - _TAIL - earlier
    length = _loop_length(cycle, vocabulary.say(token_ids[-cycle:]).decode(errors="replace"))
    loop = token_ids[-length:]
    return len(loop) == length and loop[cycle:] == loop[:-cycle]


def _loop_length(cycle: int, text: str) -> int:
    """Pages seldom repeat a phrase. They do repeat cells, rows, dots and zeros."""
    if len(set(_WORD.findall(text))) >= 3 and not _TABLE_MARK.search(text):
        return max(8 * cycle, SHORTEST_LOOP)
    return max(64 * cycle, min(400 * cycle, 960))
