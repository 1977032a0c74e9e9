"""Requests of every kind, and what each kind's steps ask of the card."""

from dataclasses import replace

from PIL import Image

from lensq.engine.request import Failure, ImagePart, Message, Request, Sampling
from tests.support.simulated_cuda.card import TOKEN

PLAIN = Sampling(max_tokens=4, ignore_eos=True)
SAMPLED = replace(PLAIN, temperature=0.8, top_p=0.9)
PENALIZED = replace(PLAIN, repetition_penalty=1.2, frequency_penalty=0.5, logit_bias=((7, 2.0),))
DRAFTED = Sampling(max_tokens=24, stop_on_repetition=False)
EVERYTHING = replace(
    PENALIZED, temperature=0.8, top_p=0.9, top_k=500, min_p=0.01, top_logprobs=5, max_tokens=12
)
KINDS = {
    "greedy": {"sampling": PLAIN},
    "schema": {"sampling": replace(PLAIN, max_tokens=10), "masked": True},
    "top-p": {"sampling": SAMPLED},
    "penalties": {"sampling": PENALIZED},
    "logprobs": {"sampling": replace(PLAIN, top_logprobs=5)},
    "labels": {"labels": ("cat", "cat food", "no")},
    "drafts": {"sampling": DRAFTED, "predicted": True},
    "shared prefix": {"sampling": PLAIN, "instruction": "Rate this from 1 to 5. " * 10},
    "everything": {
        "sampling": replace(EVERYTHING, ignore_eos=False),
        "masked": True,
        "predicted": True,
    },
}
LARGE_IMAGES = {"photo": (4032, 3024), "largest": (4096, 4096)}


class OpenSchema:
    """The card always chooses one token, which no real grammar would go on allowing."""

    def __init__(self, size, taken=0):
        self._size, self._taken = size, taken

    def allowed(self):
        return b"\xff" * -(-self._size // 8)

    def take(self, token_id):
        self._taken += 1
        return False

    def ahead(self, drafts):
        return [self.allowed()] * len(drafts)

    def forced(self):
        return [TOKEN] * 2 if self._taken == 2 else []

    def copy(self):
        return OpenSchema(self._size, self._taken)


class Traffic:
    def __init__(self, card, engine, input_processor):
        self._card, self._engine, self._input_processor = card, engine, input_processor
        self._count, self._plan = 0, []
        submit = engine.runner.submit

        def watched(plan):
            self._plan = plan
            submit(plan)

        engine.runner.submit = watched

    def of_kind(self, name):
        """A large image alone; or two texts, and a new image that arrives while they run."""
        if name in LARGE_IMAGES:
            self._add(LARGE_IMAGES[name], sampling=PLAIN, detail="auto")
            return self._finish()
        self._add(None, **KINDS[name])
        self._add(None, **KINDS[name])
        steps = [self._step(), self._step()]
        self._add((90, 60), **KINDS[name])
        return steps + self._finish()

    def _add(self, size, instruction="", masked=False, predicted=False, detail="low", **fields):
        self._count += 1
        images = [ImagePart(Image.new("RGB", size, self._count), detail)] if size else []
        parts = [f"{instruction}Question {self._count}", *images]
        prompt = self._input_processor.build([Message("user", parts)])
        mask = OpenSchema(self._engine.vocabulary.size) if masked else None
        prediction = (TOKEN,) * 30 * predicted
        self._engine.add(Request(str(self._count), prompt, prediction=prediction, **fields), mask)

    def _finish(self):
        steps = []
        while self._engine.busy:
            steps.append(self._step())
        return [*steps, self._step()]  # which reads what the last one left on the device

    def _step(self):
        card, self._plan = self._card, []
        card.launches, card.waits, card.compiles = [], [], []
        ended = self._engine.step()
        return {
            "launches": len(card.launches),
            "replayed": "graph" in card.launches,
            "image": any(scheduled.spans for scheduled in self._plan),
            "drafts": sum(len(scheduled.drafts) for scheduled in self._plan),
            "waits": card.waits,
            "compiles": card.compiles,
            "errors": [x.error.message for x in ended if isinstance(x, Failure)],
        }
