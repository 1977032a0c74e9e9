"""One run: list the inputs, have an executor answer them, and write each line as it finishes."""

import hashlib
import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from lensq.data.grants import is_s3
from lensq.data.sinks.base import ResultSink
from lensq.data.sinks.columns import Columns
from lensq.data.sources.files import Input, real_path
from lensq.data.sources.formats import is_table, source_for
from lensq.infra.settings import Settings
from lensq.infra.store.folder import TEMP_FOLDER, FolderStore
from lensq.protocol.recipe import Recipe
from lensq.protocol.row import BatchRow
from lensq.run.answer_cache import ANSWERS, AnswerCache
from lensq.run.base import Executor, Observer, RunError, Work, describe_skipped
from lensq.run.output import OutputFile, note_path
from lensq.run.remote import RUNS
from lensq.run.results import Results
from lensq.service.batches.ordering import Ordering
from lensq.service.models import SingleModelCheck


@dataclass(frozen=True)
class RunSummary:
    inputs: int  # the files or table rows that the driver listed, before sampling
    path: Path | None  # the file that was written


@dataclass(frozen=True)
class Run:
    """Raises `RunError` for a wrong request, and otherwise what its executor or sink raises."""

    names: list[str]  # files, folders and s3:// URLs; or one table
    recipe: Recipe
    data_dir: Path
    output: Path | ResultSink  # the caller closes a sink
    overwrite: bool = False
    sample: int | None = None
    observer: Observer = field(default_factory=Observer)

    def __post_init__(self) -> None:
        local = [name for name in self.names if not is_s3(name)]
        if urls := [name for name in local if "://" in name]:
            raise RunError(f"{urls[0]} is not a file, a folder or an s3:// URL")
        if local == self.names and not any(Path(name).exists() for name in local):
            raise RunError(f"there is no such file or folder as {local[0]}")
        if len(self.names) > 1 and any(map(is_table, self.names)):
            raise RunError("a .jsonl must be the only input; is -o missing before the output?")
        table, output = self._table, self.output
        if table and isinstance(output, Path) and real_path(output) == real_path(Path(table)):
            raise RunError("the output must be another file than the input")

    def execute(self, executor: Executor) -> RunSummary:
        unlisted = [name for name in dict.fromkeys(self.names) if executor.lists(name)]
        if unlisted and self.sample:
            raise RunError(
                f"with --url, --sample needs local images, since the server reads {unlisted[0]}; "
                "leave out --url, or start it and watch the first answers"
            )
        recipe = self.recipe.model_copy(update={"model": executor.check(self.recipe)})
        listed = [name for name in self.names if name not in unlisted]
        with ExitStack() as stack:
            files: list[Input] = []
            rows: Iterable[BatchRow] = []
            if listed and self._table:
                ordering = stack.enter_context(Ordering())
                rows = self._read_table(self._table, str(recipe.model), ordering)
                total = ordering.rows
            else:
                total = len(files := self._list_files(listed) if listed else [])
            output = self._checked_output(unlisted, files)
            fingerprint = executor.start(self.observer)
            if isinstance(output, OutputFile):
                sink = stack.enter_context(output.open(Columns.of(recipe), fingerprint))
            else:
                sink = output
            title = ", ".join(listed) + (" (sample)" if self.sample else "")
            if self.sample:
                files, rows = (
                    [*sample_of(files, total, self.sample)],
                    sample_of(rows, total, self.sample),
                )
            store = FolderStore(self.data_dir)
            results = Results(AnswerCache(store, recipe.question, fingerprint), sink, self.observer)
            results.expect(min(total, self.sample or total))
            with self.observer.answering():
                executor.answer(Work(recipe, files, rows, unlisted, title, store), results)
        return RunSummary(total, output.path if isinstance(output, OutputFile) else None)

    @property
    def _table(self) -> str | None:
        return self.names[0] if is_table(self.names[0]) else None

    def _list_files(self, names: list[str]) -> list[Input]:
        own = [self.data_dir / name for name in ("", ANSWERS, TEMP_FOLDER, RUNS)]
        if isinstance(self.output, Path):
            outputs = [self.output, _sample_path(self.output)]
            own += [*outputs, *map(note_path, outputs)]
        source = source_for(*names, own_paths=own)
        files = [Input(str(row.image_url)) for row in source.rows()]
        if source.skipped.count:
            self.observer.notify(describe_skipped(source.skipped.count, source.skipped.example))
        if not files:
            raise RunError(f"there are no files in {', '.join(names)}")
        return files

    def _read_table(self, name: str, model: str, ordering: Ordering) -> Iterable[BatchRow]:
        """Checks and orders its rows as a server does when it plans a batch."""
        check, uses_recipe = SingleModelCheck(Settings.model_construct(models=[model]), None), False
        for row in source_for(name).rows():
            ordering.add(check(row))
            uses_recipe |= row.image_url is not None
        if not ordering.rows:
            raise RunError(f"there are no rows in {name}")
        if not uses_recipe and (unused := self.recipe.model_fields_set - {"max_pixels"}):
            spelled = {"labels": "label", "format_hint": "no-format-hint", "schema_": "schema"}
            option = spelled.get(min(unused), min(unused).replace("_", "-"))
            raise RunError(f"--{option} would do nothing: each row of {name} has its own body")
        chunks = chain(ordering.refused_chunks(), ordering.chunks())
        return map(BatchRow.model_validate_json, chain.from_iterable(chunks))

    def _checked_output(self, unlisted: list[str], files: list[Input]) -> OutputFile | ResultSink:
        if not isinstance(path := self.output, Path):
            return path
        # The inputs count as part of the question where the files in them are not known.
        inputs = self.names if any(map(is_s3, unlisted)) else []
        question = f"{inputs} {self.recipe.question} {Path.cwd()}"
        if self._table and is_s3(self._table):
            question += self._table
        elif self._table:
            with Path(self._table).open("rb") as file:
                question += hashlib.file_digest(file, "sha256").hexdigest()
        overwrite = self.overwrite
        if self.sample and not path.is_relative_to("/dev"):
            path, overwrite = _sample_path(path), True
        output = OutputFile(path, question, overwrite, self.observer.notify)
        output.check(None if unlisted or self._table else [file.name for file in files])
        return output


def sample_of[T](items: Iterable[T], total: int, size: int) -> Iterator[T]:
    """One from each of `size` equal ranges, and the same ones every time.

    Taking every n-th would see only the fronts in a folder of fronts and backs.
    """
    size, dice = min(size, total), random.Random(0)
    chosen = {dice.randrange(n * total // size, (n + 1) * total // size) for n in range(size)}
    return (item for position, item in enumerate(items) if position in chosen)


def _sample_path(output: Path) -> Path:
    return output.with_name(f"{output.stem}.sample{output.suffix}")
