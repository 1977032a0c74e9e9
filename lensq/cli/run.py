"""`lensq run`: find the inputs, have them answered, and write a line for each as it finishes."""

import asyncio
import hashlib
import os
import signal
from collections.abc import Coroutine, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from lensq.cli.config import CommandError
from lensq.cli.exit import interrupt_on_kill
from lensq.cli.output import Output
from lensq.cli.progress import Progress, say, say_skipped
from lensq.cli.remote_run import RUNS, RemoteRun, fingerprint_of
from lensq.cli.sample import estimate, sample_of, sample_path
from lensq.client import Client
from lensq.data.fetch import ImageFetcher
from lensq.data.grants import is_s3
from lensq.data.sinks.columns import Columns
from lensq.data.sources.files import Input, real_path
from lensq.data.sources.formats import is_table, source_for
from lensq.grammar.trial import try_schema
from lensq.infra.settings import LOCAL_TENANT, Settings
from lensq.infra.store.folder import DRAFTS, FolderStore
from lensq.protocol.recipe import Recipe
from lensq.protocol.row import BatchRow
from lensq.run.answer_cache import ANSWERS, Report
from lensq.run.local import LocalRun
from lensq.service.batches.ordering import Ordering
from lensq.workers.model_choice import Loaded, ModelChoice


@dataclass(frozen=True)
class Run:
    """Its methods return how many rows failed."""

    names: list[str]
    recipe: Recipe
    data_dir: Path
    output: Path | None
    overwrite: bool
    sample: int | None

    def __post_init__(self) -> None:
        local = [name for name in self.names if not is_s3(name)]
        if urls := [name for name in local if "://" in name]:
            raise CommandError(f"{urls[0]} is not a file, a folder or an s3:// URL")
        if local == self.names and not any(Path(name).exists() for name in local):
            raise CommandError(f"there is no such file or folder as {local[0]}")
        if len(self.names) > 1 and any(map(is_table, self.names)):
            raise CommandError("a .jsonl must be the only input; is -o missing before the output?")
        if (
            self._is_jsonl
            and self.output
            and real_path(self.output) == real_path(Path(self.names[0]))
        ):
            raise CommandError("the output must be another file than the input")

    def here(self, choice: ModelChoice, settings: Settings) -> int:
        try_schema(self.recipe)
        if os.environ.get("LENSQ_URL"):
            say('This runs here, though LENSQ_URL is set; add --url "$LENSQ_URL" for the server')
        output = self._output([])
        with ExitStack() as stack:
            inputs: Iterable[Input | BatchRow]
            if self._is_jsonl:
                ordering = stack.enter_context(Ordering())
                inputs, total = self._rows(ordering), ordering.rows
                output.check(None)
            else:
                inputs = files = self._files(self.names)
                total = len(files)
                output.check([file.name for file in files])
            progress = Progress(min(total, self.sample or total))

            def on_loaded(loaded: Loaded) -> Report:
                """Only now is an earlier output replaced, since its lines are about to come."""
                rounded = f", quantized to {choice.quantize}" if choice.quantize else ""
                say(f"Running on {loaded.device} in {loaded.dtype}{rounded}")
                columns = Columns.of(self.recipe)
                lines = stack.enter_context(output.open(progress, columns, loaded.fingerprint))
                stack.enter_context(progress)
                return lines

            sources = ImageFetcher(settings.model_copy(update={"tenants": None}), LOCAL_TENANT)
            run = LocalRun(self.recipe, choice, sources, FolderStore(self.data_dir))
            say(f"Loading {choice.model}")
            _run_until_killed(run.answer(self._chosen(inputs, total), on_loaded))
        return self._sum_up(progress, total, output)

    def on(self, client: Client, model: str | None) -> int:
        wholes = [name for name in dict.fromkeys(self.names) if is_s3(name) or self._is_jsonl]
        if wholes and self.sample:
            raise CommandError(
                f"with --url, --sample needs local images, since the server reads {wholes[0]}; "
                "leave out --url, or start it and watch the first answers"
            )
        recipe = self.recipe.model_copy(update={"model": client.model(model)})
        local = [name for name in self.names if name not in wholes]
        files = self._files(local) if local else []
        output = self._output(self.names if any(map(is_s3, wholes)) else [])
        output.check(None if wholes else [file.name for file in files])
        title = ", ".join(local) + (" (sample)" if self.sample else "")
        fingerprint, progress = fingerprint_of(client, str(recipe.model)), Progress(0)
        with output.open(progress, Columns.of(recipe), fingerprint) as lines, progress:
            store = FolderStore(self.data_dir)
            run = RemoteRun(client, recipe, fingerprint, store, lines, progress)
            run.answer(wholes, [*self._chosen(files, len(files))], title)
        return self._sum_up(progress, len(files), output)

    def _chosen[T](self, inputs: Iterable[T], total: int) -> Iterable[T]:
        return sample_of(inputs, total, self.sample) if self.sample else inputs

    def _sum_up(self, progress: Progress, total: int, output: Output) -> int:
        if output.path:
            say(f"Wrote {output.path}")
        if self.sample:
            say(estimate(progress, min(self.sample, total), total))
        return progress.failed

    @property
    def _is_jsonl(self) -> bool:
        return is_table(self.names[0])

    def _output(self, unlisted: list[str]) -> Output:
        """`unlisted` are the inputs, if the files in them are not known here."""
        question = f"{unlisted} {self.recipe.question} {Path.cwd()}"
        if self._is_jsonl and is_s3(name := self.names[0]):
            question += name
        elif self._is_jsonl:
            with Path(name).open("rb") as file:
                question += hashlib.file_digest(file, "sha256").hexdigest()
        if self.sample and self.output and not self.output.is_relative_to("/dev"):
            return Output(sample_path(self.output), question, overwrite=True)
        return Output(self.output, question, self.overwrite)

    def _files(self, names: list[str]) -> list[Input]:
        own = [self.data_dir / name for name in ("", ANSWERS, DRAFTS, RUNS)]
        if self.output:
            own += Output.own_paths(self.output) + Output.own_paths(sample_path(self.output))
        source = source_for(*names, own_paths=own)
        files = [Input(str(row.image_url)) for row in source.rows()]
        if source.skipped.count:
            say_skipped(source.skipped.count, source.skipped.example)
        if not files:
            raise CommandError(f"there are no files in {', '.join(names)}")
        return files

    def _rows(self, ordering: Ordering) -> Iterable[BatchRow]:
        """In the order that a server would plan."""
        name, uses_recipe = self.names[0], False
        for row in source_for(name).rows():
            ordering.add(row)
            uses_recipe |= row.image_url is not None
        if not ordering.rows:
            raise CommandError(f"there are no rows in {name}")
        if not uses_recipe and (unused := self.recipe.model_fields_set - {"max_pixels"}):
            spelled = {"labels": "label", "format_hint": "no-format-hint", "schema_": "schema"}
            option = spelled.get(min(unused), min(unused).replace("_", "-"))
            raise CommandError(f"--{option} would do nothing: each row of {name} has its own body")
        chunks = chain(ordering.refused_chunks(), ordering.chunks())
        return map(BatchRow.model_validate_json, chain.from_iterable(chunks))


def _run_until_killed(work: Coroutine[None, None, None]) -> None:
    """SIGTERM cancels the work, as asyncio does on Ctrl-C, and then raises `KeyboardInterrupt`."""

    async def cancellable() -> None:
        task, loop = asyncio.current_task(), asyncio.get_running_loop()
        assert task
        signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(task.cancel))
        try:
            await work
        finally:
            interrupt_on_kill()

    try:
        asyncio.run(cancellable())
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
