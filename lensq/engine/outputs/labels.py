"""The probability that the model's answer means each of a list of labels.

A sequence reads the odds of one node's children in the tree of spellings, goes on to one child, and
forks for the others. The prefix cache spares the forks the prompt and its images. Each label's
likeliest spelling is followed to its end, and any other for as long as its odds are not negligible.
"""

import math
from collections import ChainMap
from dataclasses import dataclass, replace

from lensq.engine.core.sequence import Sequence
from lensq.engine.inputs.vocabulary import Vocabulary
from lensq.engine.outputs.generation import SequenceState, TokenBudget
from lensq.engine.outputs.label_tree import Node, tree_of
from lensq.engine.request import Delta, Request, RequestError, RequestOutput, Sampling
from lensq.engine.sampling.logits_processors import LogitsControls
from lensq.engine.sampling.sampler import SampledToken

NEGLIGIBLE = 1e-4  # as a share of the probability that the labels hold together
ROUGH = 0.002  # the same share, for a voter
SMOOTHING = 0.05  # spread evenly over a voter's labels, so that no voter can rule one out
_LEAST = 1e-300  # so that a long and unlikely label does not round to 0


@dataclass(frozen=True)
class Walker:
    """A sequence's place in the tree. The token that the sampler chooses for it is not used."""

    node: Node
    odds: float  # of the path to the node
    carries: frozenset[int]  # the labels whose likeliest spelling this is
    sampling = Sampling()
    draw, tokens_left = 0.0, 1

    def controls(self) -> LogitsControls:
        return LogitsControls(probes=self.node.children.keys(), probe_set=self.node.ends)

    def children(self, choice: SampledToken) -> list["Walker"]:
        children, heirs = self.node.children, dict[int, int]()
        for token_id in sorted(children, key=choice.probed.__getitem__):
            heirs |= dict.fromkeys(children[token_id].leads_to & self.carries, token_id)
        return [
            Walker(
                child,
                self.odds * math.exp(choice.probed[token_id]),
                frozenset(x for x in child.leads_to if heirs.get(x) == token_id),
            )
            for token_id, child in children.items()
        ]


@dataclass(frozen=True)
class Thinker:
    """The first sequence, while a thinking model may still be reasoning."""

    state: SequenceState
    root: Walker
    draw, tokens_left = 0.0, 1

    @property
    def sampling(self) -> Sampling:
        return self.state.sampling

    def controls(self) -> LogitsControls:
        own = self.state.controls() or LogitsControls()
        return replace(own, probes=[*own.probes, *self.root.node.children])


class LabelScorer:
    def __init__(
        self,
        request: Request,
        budget: TokenBudget,
        vocabulary: Vocabulary,
        negligible: float = NEGLIGIBLE,
    ) -> None:
        """`budget` is for reasoning; the longest spelling must fit after it."""
        tree = tree_of(request.labels, request.prompt.letters, vocabulary)
        if (request.sampling.max_tokens or tree.needed) < tree.needed:
            message = f"the longest label has {tree.needed} tokens, which is more than max_tokens"
            raise RequestError("invalid_request", message)
        self._first = Sequence(request)
        self._root = Walker(tree.root, 1.0, frozenset(range(len(request.labels))))
        self._state = SequenceState(self._first, budget, vocabulary, constrained=True)
        self._cut_off: RequestOutput | None = None
        self._stem = self._first  # holds the prompt and any reasoning
        self.branches: dict[Sequence, Walker | Thinker] = {
            self._first: Thinker(self._state, self._root) if request.prompt.thinking else self._root
        }
        self._read: dict[Node, float] = {}  # parents first, with the odds of ending at each
        self._passed_over: list[Walker] = []
        self._bar = self._negligible = negligible

    def extend(self, sequence: Sequence, choice: SampledToken, _: list[Delta]) -> list[Sequence]:
        """Returns the new sequences."""
        if isinstance(walker := self.branches[sequence], Thinker):
            if self._state.reasons(choice):
                if answer := self._state.extend(choice):
                    self._cut_off, self.branches = answer, {}
                return []
            walker = self._root
        del self.branches[sequence]
        if walker is self._root:
            self._stem = sequence.fork()
        self._read[walker.node] = walker.odds * math.exp(choice.probed_set)
        onward = self._worth_following(walker.children(choice))
        if onward:
            sequence.token_ids.append(onward[0].node.tokens[-1])
            self.branches[sequence] = onward.pop(0)
        elif not self.branches:
            # The bar falls with the labels' total, which is known only now.
            self._bar = self._negligible * sum(self._shares().values())
            passed_over, self._passed_over = self._passed_over, []
            onward = self._worth_following(passed_over)
        return [self._fork(other) for other in onward]

    def answer(self, votes: list[float] | None = None) -> RequestOutput:
        """`votes` take the place of the labels' own odds."""
        if self._cut_off:
            return self._cut_off
        labels, shares = self._first.request.labels, self._shares()
        odds = [0.0] * len(labels)
        for node, share in shares.items():
            odds[node.label or 0] += share
        odds = votes or odds
        best, total = odds.index(max(odds)), sum(odds)
        spelling = max((x for x in shares if x.label == best), key=shares.__getitem__)
        reasoned = self._state.answer(None)
        return replace(
            reasoned,
            text=labels[best],
            token_ids=[*reasoned.token_ids, *spelling.tokens],
            labels={label: own / total for label, own in zip(labels, odds, strict=True)},
            label_coverage=min(sum(shares.values()), 1.0),
        )

    def _worth_following(self, walkers: list[Walker]) -> list[Walker]:
        worth = list[Walker]()
        for walker in walkers:
            is_worth = walker.carries or walker.odds > self._bar
            (worth if is_worth else self._passed_over).append(walker)
        return worth

    def _fork(self, walker: Walker) -> Sequence:
        fork = self._stem.fork()
        fork.token_ids += walker.node.tokens
        self.branches[fork] = walker
        return fork

    def _shares(self) -> dict[Node, float]:
        """The odds of each spelling that was read, less those of answers that mean a longer one."""
        shares, claimed = dict[Node, float](), dict[Node, float]()
        for node, ending in reversed(self._read.items()):
            below = {x: claimed.get(child, 0.0) for x, child in node.children.items()}
            own = 0.0
            if node.ends:
                longer = sum(odds for x, odds in below.items() if x in node.ends.token_ids)
                own = max(ending - longer, _LEAST)
                if node.label is not None:
                    shares[node] = own
            claimed[node] = own + sum(below.values())
        return shares


class EnsembleLabelScorer:
    """The prompt gives the coverage, and the product of its voters' odds gives the labels' odds.

    They all share the images and their blocks. Equal prompts are read once.
    """

    def __init__(self, request: Request, budget: TokenBudget, vocabulary: Vocabulary) -> None:
        self._main = LabelScorer(request, budget, vocabulary)
        plain = replace(request, sampling=Sampling())
        self._voters = [
            self._main
            if prompt.token_ids == request.prompt.token_ids
            else LabelScorer(replace(plain, prompt=prompt), budget, vocabulary, ROUGH)
            for prompt in request.prompt.voters
        ]
        self.branches = ChainMap(self._main.branches, *(x.branches for x in self._voters))

    def extend(
        self, sequence: Sequence, choice: SampledToken, deltas: list[Delta]
    ) -> list[Sequence]:
        own = next((x for x in self._voters if sequence in x.branches), self._main)
        return own.extend(sequence, choice, deltas)

    def answer(self) -> RequestOutput:
        votes = [*zip(*((x.answer().labels or {}).values() for x in self._voters), strict=True)]
        floor = SMOOTHING / len(votes)
        return self._main.answer([math.prod(x + floor for x in own) for own in votes])
