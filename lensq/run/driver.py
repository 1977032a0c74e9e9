"""One run: list the inputs, have an executor answer them, and write each line as it finishes."""

import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from lensq.data.grants import is_s3
from lensq.data.sinks.base import ResultSink
from lensq.data.sinks.columns import Columns
from lensq.data.sources.formats import is_table, list_files, source_for
from lensq.infra.settings import Settings
from lensq.infra.store.folder import TEMP_FOLDER, FolderStore
from lensq.protocol.recipe import Recipe
from lensq.protocol.row import BatchRow
from lensq.run.answer_cache import ANSWERS, AnswerCache
from lensq.run.output import OutputFile, note_path
from lensq.run.remote import RUNS
from lensq.run.work import Executor, Input, Observer, RunError, Work, describe_skipped, identity_of
from lensq.service.batches.ordering import Ordering
from lensq.service.models import SingleModelCheck


@dataclass(frozen=True)
class Run:
    """Raises `RunError` for a wrong request, and otherwise what its executor or sink raises."""

    names: list[str]  # files, folders and s3:// URLs; or one table
    recipe: Recipe
    data_dir: Path
    output: Path | ResultSink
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
        if table and isinstance(output, Path) and output.resolve() == Path(table).resolve():
            raise RunError("the output must be another file than the input")

    def execute(self, executor: Executor) -> int:
        """Returns how many files or table rows it listed, before sampling."""
        unlisted = [name for name in dict.fromkeys(self.names) if executor.lists(name)]
        if unlisted and self.sample:
            raise RunError(
                f"with --url, --sample needs local images, since the server reads {unlisted[0]}; "
                "leave out --url, or start it and watch the first answers"
            )
        recipe = self.recipe.model_copy(update={"model": executor.check(self.recipe)})
        listed = [name for name in self.names if name not in unlisted]
        with ExitStack() as stack:
            inputs: Iterable[Input]
            if listed and self._table:
                ordering = stack.enter_context(Ordering())
                inputs = self._read_table(self._table, str(recipe.model), ordering)
                total, files = ordering.rows, None
            else:
                inputs = files = self._list_files(listed) if listed else []
                total = len(files)
            sink = self.output
            if isinstance(sink, Path):
                sink = self._output_file(sink, unlisted)
                sink.check(None if unlisted else files)
            fingerprint = executor.start(self.observer)
            if isinstance(sink, OutputFile):
                stack.enter_context(sink.open(Columns.of(recipe), fingerprint))
            title = ", ".join(listed)
            if self.sample:
                inputs, title = sample_of(inputs, total, self.sample), f"{title} (sample)"
            cache = AnswerCache(FolderStore(self.data_dir), recipe.question, fingerprint)
            self.observer.expect(min(total, self.sample or total))
            with self.observer.answering():
                executor.answer(Work(recipe, inputs, unlisted, title, cache, sink, self.observer))
        if isinstance(sink, OutputFile):
            self.observer.notify(f"Wrote {sink.path}")
        return total

    @property
    def _table(self) -> str | None:
        return self.names[0] if is_table(self.names[0]) else None

    def _list_files(self, names: list[str]) -> list[str]:
        own = [self.data_dir / name for name in ("", ANSWERS, TEMP_FOLDER, RUNS)]
        if isinstance(self.output, Path):
            outputs = [self.output, _sample_path(self.output)]
            own += [*outputs, *map(note_path, outputs)]
        files, skipped = list_files(names, own)
        if skipped.count:
            self.observer.notify(describe_skipped(skipped))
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

    def _output_file(self, path: Path, unlisted: list[str]) -> OutputFile:
        # The inputs count as part of the question where the files in them are not known.
        inputs = self.names if any(map(is_s3, unlisted)) else []
        question = f"{inputs} {self.recipe.question} {Path.cwd()}"
        if self._table:
            question += identity_of(self._table)
        overwrite = self.overwrite
        if self.sample and not path.is_relative_to("/dev"):
            path, overwrite = _sample_path(path), True
        return OutputFile(path, question, overwrite, self.observer.notify)


def sample_of[T](items: Iterable[T], total: int, size: int) -> Iterator[T]:
    """One from each of `size` equal ranges, and the same ones every time.

    Taking every n-th would see only the fronts in a folder of fronts and backs.
    """
    size, dice = min(size, total), random.Random(0)
    chosen = {dice.randrange(n * total // size, (n + 1) * total // size) for n in range(size)}
    return (item for position, item in enumerate(items) if position in chosen)


def _sample_path(output: Path) -> Path:
    return output.with_name(f"{output.stem}.sample{output.suffix}")
