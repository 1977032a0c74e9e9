"""An engine with its prompter, driven as the worker drives it."""

import itertools
from dataclasses import replace

from lensq.engine.checkpoint import Checkpoint
from lensq.engine.core.cache_specs import block_values
from lensq.engine.engine import Engine
from lensq.engine.executor.runtime_config import RuntimeConfig
from lensq.engine.inputs.input_processor import InputProcessor
from lensq.engine.models.family import family_of
from lensq.engine.options import EngineOptions
from lensq.engine.request import FormatHint, Request, Sampling
from tests.support.samples import TOKENS, Picture, Seen, ask, for_engine

AS_ON_A_GPU = {"overlap": True, "capture": lambda run: run, "admit_share": 0.3}
GREEDY = Sampling(max_tokens=TOKENS, top_logprobs=5, ignore_eos=True)


class Driver:
    def __init__(self, model, blocks=None, runtime=None, **options):
        checkpoint = Checkpoint(model)
        if blocks:
            specs = family_of(checkpoint).decoder.cache_specs
            options["kv_cache_bytes"] = 4 * blocks * block_values(specs)
        options = EngineOptions(**{"dtype": "float32", "device": "cpu", **options})
        self.model = model
        self.input_processor = InputProcessor(checkpoint)
        self.engine = Engine(
            checkpoint, options, replace(RuntimeConfig.choose(options), **runtime or {})
        )
        self.scheduler = self.engine.scheduler
        self._ids = map(str, itertools.count())

    def add(
        self, conversation, sampling=GREEDY, tenant="", mask=None, template_kwargs=None, **fields
    ):
        hint = fields.pop("hint", FormatHint())
        prompt = self.input_processor.build(for_engine(conversation), hint, **template_kwargs or {})
        request = Request(next(self._ids), prompt, sampling, tenant, **fields)
        self.engine.add(request, mask)
        return request.id

    def finish(self):
        outcomes = {}
        while self.engine.busy:
            outcomes |= {outcome.id: outcome for outcome in self.engine.step()}
        assert self.scheduler.cache.pool.free == self.scheduler.cache.pool.size
        return outcomes

    def answer(self, conversation, sampling=GREEDY, tenant="", **fields):
        request_id = self.add(conversation, sampling, tenant, **fields)
        return self.finish()[request_id]

    def together(self, conversations, sampling=GREEDY):
        ids = [self.add(conversation, sampling) for conversation in conversations]
        outcomes = self.finish()
        return [seen(outcomes[request_id]) for request_id in ids]

    def alone(self, conversation):
        return self.together([conversation])[0]


def seen(answer):
    logprobs = [[other.logprob for other in token.top] for token in answer.logprobs]
    return Seen(answer.prompt_token_ids, answer.token_ids, logprobs, answer.cached_tokens)


PICTURES = [ask(Picture(50, 50, seed, "low"), "What is this?") for seed in range(8)]


def count_encoded(driver, fail_on=None):
    """Watch the encoder, and make it raise whenever its pack holds the pixels `fail_on`."""
    cache, encoded = driver.engine.runner.images, []
    encoder = cache._encoder

    def watched(crops):
        if any((crop.numpy() == fail_on).all() for crop in crops):
            raise RuntimeError("poisoned tile")
        encoded.extend(range(len(crops)))
        return encoder(crops)

    cache._encoder = watched
    return encoded


def request_for(driver, conversation, name="odd"):
    return Request(name, driver.input_processor.build(for_engine(conversation)), GREEDY)
