"""Put recipes to a picture as a worker does, within this process."""

from benchmarks.accuracy.tasks import Call
from benchmarks.timing import start_engine
from lensq.engine.checkpoint import Checkpoint
from lensq.engine.request import Request, RequestOutput
from lensq.grammar.masks import Grammars
from lensq.protocol.recipe import Recipe
from lensq.workers.adapter import prompt_task_of, sampling_of
from lensq.workers.preprocess.messages import Messages


class Asker:
    def __init__(self, model: str, detail: str) -> None:
        self._engine, self._input_processor = start_engine(Checkpoint(model), kv_cache_bytes=2**31)
        self._grammars, self._detail = Grammars(self._engine.vocabulary), detail

    def ask(self, calls: list[tuple[bytes, Call]]) -> list[RequestOutput]:
        """Each call with its picture."""
        for number, (png, call) in enumerate(calls):
            chat = Recipe.model_validate(call | {"detail": self._detail}).request(url="")
            task = prompt_task_of(chat, [png], tenant="")
            prompt = self._input_processor.build(Messages(task.turns), task.hint)
            request = Request(
                str(number), prompt, sampling_of(chat), labels=tuple(chat.labels or ())
            )
            schema = chat.schema_text()
            self._engine.add(request, self._grammars.mask(schema) if schema else None)
        answers = []
        while self._engine.busy:
            for outcome in self._engine.step():
                if not isinstance(outcome, RequestOutput):
                    raise RuntimeError(outcome.error.message)
                answers.append(outcome)
        return sorted(answers, key=lambda answer: int(answer.id))
