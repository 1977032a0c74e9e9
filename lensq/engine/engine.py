"""The engine: requests go in, and each step schedules, runs and records."""

import logging

import torch

from lensq.engine.block_pool import BlockPool
from lensq.engine.checkpoint import Checkpoint
from lensq.engine.encoder_cache import EncoderCache
from lensq.engine.hardware import Hardware
from lensq.engine.memory import count_blocks
from lensq.engine.models.family import Family
from lensq.engine.models.registry import family_of
from lensq.engine.models.weights import Weights
from lensq.engine.options import EngineOptions
from lensq.engine.reply import Reply
from lensq.engine.request import (
    DEFAULT_MAX_TOKENS,
    Answer,
    Failure,
    ModelError,
    Request,
    RequestError,
)
from lensq.engine.runner import Runner
from lensq.engine.sampler import Choice, choose
from lensq.engine.scheduler import Plan, Scheduler
from lensq.engine.self_check import check_for
from lensq.engine.sequence import Sequence
from lensq.engine.vocabulary import Vocabulary
from lensq.kernels.blocks import BLOCK_TOKENS

log = logging.getLogger(__name__)


class Engine:
    """One thread calls all of its methods."""

    @torch.inference_mode()
    def __init__(
        self, checkpoint: Checkpoint, options: EngineOptions, hardware: Hardware | None = None
    ) -> None:
        """Raises `ModelError`, or `KernelMismatchError` if this device computes wrongly."""
        family, awq_group = family_of(checkpoint), checkpoint.awq_group
        stored_dtype = None if family.overflows_float16 else checkpoint.stored_dtype
        self.hardware = hardware = hardware or Hardware.choose(options, stored_dtype)
        check_for(family, awq_group, hardware)
        kernels, device, dtype = hardware.kernels, hardware.device, hardware.dtype
        try:
            weights = Weights(checkpoint.tensors(), kernels, device, dtype, awq_group)
            encoder, decoder = family.load(weights)
            weights.finish()
            blocks = count_blocks(family, encoder, decoder, hardware, options)
        except torch.OutOfMemoryError as error:
            raise _no_room(checkpoint, family) from error
        if blocks < 1:
            raise _no_room(checkpoint, family)
        images = EncoderCache(
            encoder, hardware.device, options.encoder_cache_bytes, hardware.pack_bytes
        )
        self.runner = Runner(decoder, images, hardware, blocks)
        self.scheduler = Scheduler(BlockPool(blocks), hardware.step_tokens, hardware.step_sequences)
        self._config = family.decoder
        self._vocabulary = Vocabulary(checkpoint, family.end_tokens)
        self._replies: dict[str, Reply] = {}

    @property
    def busy(self) -> bool:
        return bool(self._replies)

    def add(self, request: Request) -> None:
        """Raises `RequestError` unless the request could finish on an empty engine."""
        if request.id in self._replies:
            raise ValueError(f"request {request.id} is already in the engine")
        sequence = Sequence(request)
        sequence.switch_table(self._config.rope.table_for(len(sequence.token_ids)))
        self._replies[request.id] = Reply(sequence, self._max_tokens(request), self._vocabulary)
        self.scheduler.add(sequence)

    def cancel(self, request_id: str) -> None:
        """Drop a request, if it is still here. No outcome follows for it."""
        if reply := self._replies.pop(request_id, None):
            self.scheduler.remove(reply.sequence)

    @torch.inference_mode()
    def step(self) -> list[Answer | Failure]:
        """Advance by one plan, and return what ended. Raises only if the device is lost."""
        if not (plan := self.scheduler.plan()):
            return []
        replies = [self._replies[stretch.sequence.request.id] for stretch in plan]
        try:
            logits = self.runner.run(plan)
            choices = choose(logits, [r.sampling for r in replies], [r.draw for r in replies])
        except Exception as error:
            outcomes = self._isolate(plan, error)
        else:
            outcomes = self._record(replies, choices)
        for outcome in outcomes:
            self.cancel(outcome.id)
        return outcomes

    def _record(self, replies: list[Reply], choices: list[Choice | None]) -> list[Answer | Failure]:
        outcomes: list[Answer | Failure] = []
        for reply, choice in zip(replies, choices, strict=True):
            if reply.sequence.computed < len(reply.sequence.token_ids):
                continue
            if choice is None:
                message = f"the model overflowed in {self.hardware.dtype}; try a wider dtype"
                outcomes.append(Failure(reply.sequence.request.id, "engine_error", message))
            elif answer := reply.extend(choice):
                outcomes.append(answer)
            else:
                self._follow_rope_table(reply.sequence)
        return outcomes

    def _follow_rope_table(self, sequence: Sequence) -> None:
        """A sequence that outgrows its table is computed again, from the start, with the next."""
        if (table := self._config.rope.table_for(len(sequence.token_ids))) != sequence.rope_table:
            self.scheduler.remove(sequence)
            sequence.switch_table(table)
            self.scheduler.add(sequence, first=True)

    def _isolate(self, plan: Plan, error: Exception) -> list[Answer | Failure]:
        """Retry a failed step's sequences singly. One that fails alone is to blame."""
        log.error("a step of %d sequences failed", len(plan), exc_info=error)
        if self.hardware.device.type == "cuda":
            torch.cuda.synchronize()  # raises again if the device is lost, which is nobody's fault
        self.scheduler.undo(plan)
        if len(plan) > 1:
            return []
        message = f"the engine failed on this job: {type(error).__name__}: {error}"
        return [Failure(plan[0].sequence.request.id, "engine_error", message)]

    def _max_tokens(self, request: Request) -> int:
        prompt, asked = len(request.prompt.token_ids), request.sampling.max_tokens
        limit, bound = min(
            (self._config.context, "the model's context"),
            (self.scheduler.pool.size * BLOCK_TOKENS, "this worker's KV cache"),
        )
        if prompt + (asked or 1) > limit:
            answer = f" and max_tokens is {asked}" if asked else ""
            raise RequestError(
                "context_length_exceeded",
                f"the prompt has {prompt} tokens, images included,{answer} "
                f"but {bound} holds {limit} for prompt and answer together",
            )
        return asked or min(DEFAULT_MAX_TOKENS, limit - prompt)


def _no_room(checkpoint: Checkpoint, family: Family) -> ModelError:
    advice = "; a lower max_pixels needs less" if family.takes_max_pixels else ""
    return ModelError(
        f"{checkpoint.name} and its largest image leave no room for a KV cache{advice}"
    )
