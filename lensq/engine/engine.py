"""The engine: requests go in, and each step schedules, runs and records."""

import logging
import math

import torch

from lensq.engine.checkpoint import Checkpoint
from lensq.engine.core.cache_manager import KVCacheManager
from lensq.engine.core.scheduler import Scheduler, SchedulerOutput
from lensq.engine.core.sequence import Sequence
from lensq.engine.executor.runner import NO_DRAFT, SampleRow
from lensq.engine.executor.runtime_config import RuntimeConfig
from lensq.engine.executor.startup import start
from lensq.engine.inputs.vocabulary import Vocabulary
from lensq.engine.models.family import family_of
from lensq.engine.options import EngineOptions
from lensq.engine.outputs.generation import RequestState, SequenceState, TokenBudget
from lensq.engine.outputs.label_tree import tree_of
from lensq.engine.outputs.labels import EnsembleLabelScorer, LabelScorer
from lensq.engine.request import (
    DEFAULT_MAX_TOKENS,
    Delta,
    Failure,
    Request,
    RequestError,
    RequestOutput,
    TokenMask,
)
from lensq.engine.sampling.drafts import Histories
from lensq.engine.sampling.generation_config import GenerationConfig
from lensq.engine.sampling.sampler import SampledToken

log = logging.getLogger(__name__)


class Engine:
    """One thread calls all of its methods."""

    @torch.inference_mode()
    def __init__(
        self, checkpoint: Checkpoint, options: EngineOptions, runtime: RuntimeConfig | None = None
    ) -> None:
        """Raises `ModelError`, or `KernelMismatchError` if nothing computes rightly here."""
        family = family_of(checkpoint)
        self._generation_config = GenerationConfig(checkpoint)
        stored_dtype = None if family.overflows_float16 else checkpoint.stored_dtype
        runtime = runtime or RuntimeConfig.choose(options, stored_dtype)
        self.runtime, self.runner, blocks = start(checkpoint, family, options, runtime)
        self.scheduler = Scheduler(
            KVCacheManager(blocks),
            runtime.step_tokens,
            runtime.step_sequences,
            runtime.admit_share,
            runtime.step_cost,
        )
        self._config = family.decoder
        self._vocabulary = Vocabulary(
            checkpoint, family.image_processor.end_tokens, family.decoder.vocabulary
        )
        self._states: dict[str, RequestState | LabelScorer | EnsembleLabelScorer] = {}
        self._deltas: list[Delta] = []
        self._ended: list[RequestOutput | Failure] = []
        self._histories = Histories() if runtime.step_cost else None
        self._due: dict[Sequence, list[int]] = {}  # a token that is unread, after these drafts

    @property
    def busy(self) -> bool:
        return bool(self._states)

    @property
    def vocabulary(self) -> Vocabulary:
        """Other threads may read it."""
        return self._vocabulary

    def add(self, request: Request, mask: TokenMask | None = None) -> None:
        """Raises `RequestError` unless the request could finish on an empty engine."""
        if request.id in self._states:
            raise ValueError(f"request {request.id} is already in the engine")
        state: RequestState | LabelScorer | EnsembleLabelScorer
        request, asked = self._generation_config.apply(request), request.sampling.max_tokens
        if request.labels:
            depth = tree_of(request.labels, request.prompt.letters, self._vocabulary).depth
            free = self._free_after(request, depth, "the longest label has") - depth
            scorer = EnsembleLabelScorer if request.prompt.voters else LabelScorer
            state = scorer(request, _budget_for(asked, free), self._vocabulary)
        else:
            budget = _budget_for(asked, self._free_after(request, asked, "max_tokens is"))
            state = RequestState(request, budget, self._vocabulary, mask, self._histories)
        self._states[request.id] = state
        for sequence in state.branches:
            sequence.switch_table(self._config.rope.table_for(len(sequence.token_ids)))
            self.scheduler.add(sequence)

    def cancel(self, request_id: str) -> None:
        """Drop a request, if it is still here. No outcome follows for it."""
        if state := self._states.pop(request_id, None):
            for sequence in state.branches:
                self.scheduler.remove(sequence)

    def take_deltas(self) -> list[Delta]:
        """What streamed requests have gained since the last call."""
        deltas, self._deltas = self._deltas, []
        return deltas

    @torch.inference_mode()
    def step(self) -> list[RequestOutput | Failure]:
        """Advance by one plan, and return what ended. Raises only if it cannot go on at all.

        With overlap, the plan is queued on the device before the last plan's tokens are read. The
        host then records those, and works out masks, while the device computes.
        """
        # One plan can be spent on making room. More would be a fault, and a hang if it went unseen.
        if plan := self.scheduler.plan() or self.scheduler.plan():
            self._launch(plan)
        elif self.busy and not self._due:
            raise RuntimeError("the scheduler has requests, and can plan none of them")
        if not (plan and self.runtime.overlap):
            self._collect()
        ended, self._ended = self._ended, []
        return ended

    def _launch(self, plan: SchedulerOutput) -> None:
        try:
            self.runner.submit([*plan.values()])
        except Exception as error:
            self._collect()
            return self._isolate(plan, error)
        self._collect()
        try:
            self._sample(plan)
        except Exception as error:
            self._isolate(plan, error)

    def _sample(self, plan: SchedulerOutput) -> None:
        rows, due = list[SampleRow](), dict[Sequence, list[int]]()
        for place, (sequence, scheduled) in enumerate(plan.items()):
            state = self._states.get(sequence.request.id)
            if not (state and sequence.caught_up and (branch := state.branches.get(sequence))):
                continue
            try:
                choices = [(branch.draw, controls := branch.controls())]
            except RequestError as error:
                self._end(Failure(sequence.request.id, error))
                continue
            probes = controls and controls.probes  # which may overrule the sampler
            if scheduled.drafts and isinstance(branch, SequenceState) and not probes:
                choices += branch.after_drafts(scheduled.drafts[: self._rope_room(sequence)])
            due[sequence] = drafts = scheduled.drafts[: len(choices) - 1]
            for depth, draft in enumerate([*drafts, NO_DRAFT]):
                rows.append(SampleRow(place, depth, draft, branch.sampling, *choices[depth]))
            sequence.expect(
                len(drafts), branch.tokens_left > len(choices) and not probes, len(due) - 1
            )
        if rows:
            self.runner.sample(rows)
        self._due = due

    def _collect(self) -> None:
        """Wait for the tokens that are unread, and record them up to the first rejected draft."""
        due, self._due = self._due, {}
        choices, first = self.runner.collect(), 0
        for sequence, drafts in due.items():
            own = choices[first : first + len(drafts) + 1]
            tokens, first = _accepted(own, drafts) if drafts else own, first + len(own)
            sequence.settle(rejected=len(own) - len(tokens))
            for choice in tokens:
                state = self._states.get(sequence.request.id)
                wanted = state and sequence in state.branches
                if wanted and (outcome := self._record(sequence, choice)):
                    self._end(outcome)

    def _end(self, outcome: RequestOutput | Failure) -> None:
        self._ended.append(outcome)
        self.cancel(outcome.id)

    def _record(
        self, sequence: Sequence, choice: SampledToken | None
    ) -> RequestOutput | Failure | None:
        request_id = sequence.request.id
        if choice is None:
            message = f"the model overflowed in {self.runtime.dtype}; try a wider dtype"
            return Failure(request_id, RequestError("engine_error", message))
        state = self._states[request_id]
        try:
            forks = state.extend(sequence, choice, self._deltas)
        except RequestError as error:
            return Failure(request_id, error)
        for fork in forks:
            self.scheduler.add(fork, first=True)
            self._follow_rope_table(fork)
        if sequence in state.branches:
            self._follow_rope_table(sequence)
        else:
            self.scheduler.remove(sequence)
        return None if state.branches else state.answer()

    def _follow_rope_table(self, sequence: Sequence) -> None:
        """A sequence that outgrows its table is computed again, from the start, with the next."""
        if (table := self._config.rope.table_for(len(sequence.token_ids))) != sequence.rope_table:
            self.scheduler.remove(sequence)
            sequence.switch_table(table)
            self.scheduler.add(sequence, first=True)

    def _rope_room(self, sequence: Sequence) -> int | None:
        """How many tokens it can gain and keep its table, if there is a bound."""
        room = self._config.rope.switch - len(sequence.token_ids)
        return int(room) if 0 <= room < math.inf else None

    def _isolate(self, plan: SchedulerOutput, error: Exception) -> None:
        """Retry in smaller steps if memory ran out, or singly. What fails alone is to blame."""
        log.error("a step of %d sequences failed", len(plan), exc_info=error)
        if self.runtime.device.type == "cuda":
            torch.cuda.synchronize()  # raises again if the device is lost, which is nobody's fault
        if isinstance(error, torch.OutOfMemoryError | MemoryError) and self.scheduler.shrink(plan):
            return
        self.scheduler.undo(plan)
        if len(plan) == 1 and (request_id := next(iter(plan)).request.id) in self._states:
            message = f"the engine failed on this job: {type(error).__name__}: {error}"
            self._end(Failure(request_id, RequestError("engine_error", message)))

    def _free_after(self, request: Request, asked: int | None, wording: str) -> int:
        """How many tokens fit after the prompt. Raises `RequestError` if that is under `asked`."""
        prompt = max(len(x.token_ids) for x in (request.prompt, *request.prompt.voters))
        limit, bound = min(
            (self._config.context, "the model's context"),
            (self.scheduler.cache.capacity, "this worker's KV cache"),
        )
        if prompt + (asked or 1) > limit:
            answer = f" and {wording} {asked}" if asked else ""
            raise RequestError(
                "context_length_exceeded",
                f"the prompt has {prompt} tokens, images included,{answer} "
                f"but {bound} holds {limit} for prompt and answer together",
            )
        return limit - prompt


def _accepted(choices: list[SampledToken | None], drafts: list[int]) -> list[SampledToken | None]:
    """The choices that confirm a draft, and the next. Any later one follows a wrong guess."""
    confirmed = []
    for choice, draft in zip(choices, drafts, strict=False):
        if not choice or choice.token_id != draft:
            break
        confirmed.append(choice._replace(drafted=True))
    return [*confirmed, choices[len(confirmed)]]


def _budget_for(asked: int | None, free: int) -> TokenBudget:
    """No blocks are reserved for it: an answer takes them as it grows."""
    wanted = asked or DEFAULT_MAX_TOKENS
    return TokenBudget(wanted) if wanted <= free else TokenBudget(free, "context")
