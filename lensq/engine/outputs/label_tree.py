"""The ways in which an answer can begin with a label, as a tree of tokens.

An answer means a label if it begins with the label, in any usual case, and the phrase ends there:
at an end token, a line break or a punctuation mark. So "Yes, there is" means `yes`, while "catfish"
and "cat food" do not mean `cat`. An answer that fits two labels means the longer one. In
multiple choice, a label's letter means it too.
"""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache

from lensq.engine.inputs.vocabulary import Vocabulary
from lensq.engine.request import RequestError
from lensq.engine.sampling.logits_processors import TokenSet

LEAD_INS = (
    "**",
    '"',
    "Answer: ",
    "A ",
    "An ",
    "a ",
    "an ",
)  # that do not change what an answer means
LETTER_LEAD_INS = ("**", "(", "Answer: ", "The answer is ")
MOST_LED_IN = 1024  # characters in a list; in a longer one, lead-ins would cost too much to encode
NUMBER_MARKS = ".,:"  # "3.5" does not mean 3

_PHRASE_END = re.compile(r' *[\r\n,;!)\]"”*—。，！、；：）]|[.:](?!\w)| +[.:(-]')  # noqa: RUF001
_DIGIT, _ANYTHING = re.compile(r"\d"), re.compile("")


@dataclass(eq=False, slots=True)
class Node:
    """The answers that begin with `tokens`. Those that go on with one of `ends` mean `label`."""

    tokens: tuple[int, ...] = ()
    children: dict[int, "Node"] = field(default_factory=dict)
    ends: TokenSet | None = None
    label: int | None = None  # with `ends`, None stands for a longer number, which is no label
    leads_to: set[int] = field(default_factory=set)  # labels, in an expected spelling

    def path(self, tokens: list[int]) -> list["Node"]:
        """The nodes along these tokens, which are added where they are new."""
        nodes, node = [], self
        for token_id in tokens:
            if token_id not in node.children:
                node.children[token_id] = Node((*node.tokens, token_id))
            nodes.append(node := node.children[token_id])
        return nodes


@dataclass(frozen=True)
class LabelTree:
    root: Node
    depth: int
    needed: int  # tokens, for the longest label in its shortest spelling


@lru_cache(maxsize=16)  # the rows of a batch repeat one list
def tree_of(labels: tuple[str, ...], letters: str, vocabulary: Vocabulary) -> LabelTree:
    for name in labels:
        if vocabulary.say(vocabulary.tokens_of(name), skip_special=True) != name.encode():
            raise RequestError("invalid_request", f"this model cannot spell the label {name!r}")
    root, depth, shortest = Node(), 0, dict[int, int]()
    for text, (label, is_expected) in _spellings(labels, letters[: len(labels)]).items():
        for spaced in (text, f" {text}"):
            *_, last = path = root.path(vocabulary.tokens_of(spaced))
            last.label, last.ends = label, _matching(_PHRASE_END, vocabulary, vocabulary.controls)
            for node in path if is_expected else ():
                node.leads_to.add(label)
            shortest[label] = min(len(path), shortest.get(label, len(path)))
            for mark in NUMBER_MARKS if text[-1].isdigit() else ():
                *_, after = last.path(vocabulary.tokens_of(mark))
                after.ends = after.ends or _matching(_DIGIT, vocabulary)
            depth = max(depth, len(path) + text[-1].isdigit())
            for mark in () if text[-1].isalnum() else ".,":  # in "50%.", one token may be "%."
                merged = vocabulary.tokens_of(spaced + mark)
                if (
                    tuple(merged[: len(path)]) != last.tokens
                    and not (end := root.path(merged)[-1]).ends
                ):
                    end.label, end.ends = label, _matching(_ANYTHING, vocabulary)
                    depth = max(depth, len(merged))
    return LabelTree(root, depth, max(shortest.values()))


def _spellings(labels: tuple[str, ...], letters: str) -> dict[str, tuple[int, bool]]:
    """From each text to the label that it means, and whether it is the expected way to say it.

    Labels that differ only in case or a final stop, such as `US` and `us`, are taken as given.
    """
    cores = [label.rstrip(".!").rstrip() or label for label in labels]
    rivals = Counter(core.casefold() for core in cores)
    plain = {
        text: index
        for index, (label, core) in enumerate(zip(labels, cores, strict=True))
        for text in (_cases(core) if rivals[core.casefold()] == 1 else [label])
    }
    lead_ins = LEAD_INS if sum(map(len, labels)) <= MOST_LED_IN else ()
    led_in = {lead + text: (index, False) for lead in lead_ins for text, index in plain.items()}
    spelled = led_in | {text: (index, not letters) for text, index in plain.items()}
    leads = ("", *LETTER_LEAD_INS)
    return spelled | {lead + x: (n, not lead) for lead in leads for n, x in enumerate(letters)}


def _cases(text: str) -> list[str]:
    return [text, text.lower(), text.capitalize(), text.title(), text.upper()]


@lru_cache(maxsize=8)
def _matching(
    pattern: re.Pattern[str], vocabulary: Vocabulary, besides: frozenset[int] = frozenset()
) -> TokenSet:
    texts = (vocabulary.spell(x).decode(errors="replace") for x in range(vocabulary.size))
    found = {token_id for token_id, text in enumerate(texts) if pattern.match(text)}
    return TokenSet(frozenset(found | {x for x in besides if x < vocabulary.size}))
