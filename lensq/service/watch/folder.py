"""A folder in S3 that holds a `lensq.json`, and the batches that it starts.

Each answer has a stamp in its metadata, which changes with the input's version and with the recipe.
An input whose answer has the current stamp is not answered again.
"""

import logging
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from lensq.data.grants import Grants, tenants_granted
from lensq.data.sinks.s3_folder import OutputFolder, Watch, check_output, short_digest
from lensq.grammar.trial import try_schema
from lensq.infra.s3 import S3Object, S3Path, S3RefusalError
from lensq.protocol.batch import DEFAULT_WINDOW
from lensq.protocol.errors import JobError
from lensq.protocol.recipe import MAX_RECIPE_BYTES, RECIPE_ERROR_NAME, RECIPE_NAME, Recipe
from lensq.service.batches.idempotency import Call
from lensq.service.batches.records import BatchInputSpec
from lensq.service.batches.service import BatchService
from lensq.service.services import Services
from lensq.service.watch.recipes import digest_of

log = logging.getLogger(__name__)

STAMP = "lensq-stamp"


@dataclass(frozen=True)
class WatchedFolder:
    services: Services
    tenant: str
    recipe: Recipe
    output: OutputFolder

    @classmethod
    def open(cls, services: Services, found: S3Object) -> Self | None:
        """From its `lensq.json`. If that is broken, None, and a file beside it says why."""
        report = found.path.folders()[0] / RECIPE_ERROR_NAME
        try:
            folder = cls._read(services, found)
        except JobError as error:
            log.warning("%s is not a usable recipe: %s", found.path, error.code)
            problem = error.at(RECIPE_NAME).problem.model_dump_json(indent=2)
            report.replace(report.head(), f"{problem}\n".encode(), {})
            return None
        if reported := report.head():  # files were passed over while it stood
            folder.answer_all(reported.version)
            report.delete()
        return folder

    @classmethod
    def _read(cls, services: Services, found: S3Object) -> Self:
        [tenant, *others] = tenants_granted(services.settings, found.path)
        if others:
            raise JobError("s3_forbidden", "a watched folder must be granted to one tenant only")
        recipe = Recipe.read(found.path.read(MAX_RECIPE_BYTES + 1, etag=found.etag))
        if recipe.output is None:
            raise JobError("invalid_request", 'it needs an "output", such as "s3://bucket/answers"')
        services.served(recipe.model)
        try_schema(recipe)
        services.webhooks.check(tenant, recipe.webhook_url)
        output = OutputFolder(
            inputs=str(found.path.folders()[0]),
            folder=str(S3Path.parse(recipe.output) / ""),
            watch=Watch(
                url=str(found.path), version=found.version, digest=digest_of(services, recipe)
            ),
        )
        check_output(Grants(services.settings, tenant), output)
        return cls(services, tenant, recipe, output)

    def answer_all(self, occasion: str) -> None:
        self._start(self.output, once=occasion)

    def answer(self, keys: list[str]) -> None:
        self._start(self.output, keys=keys)

    def run_table(self, found: S3Object) -> None:
        """Start one batch for each upload. It runs to its end even if the recipe changes."""
        url, stamp = str(found.path), stamp_of(found.version, "")
        whole = {"whole": url.removeprefix(self.output.inputs), "stamp": stamp, "watch": None}
        if not self.has_answer(url, stamp):
            self._start(self.output.model_copy(update=whole), once=f"{stamp} {self.output.folder}")

    def has_answer(self, url: str, stamp: str) -> bool:
        try:
            found = self.output.path_of(url).head()
        except S3RefusalError:  # writing there will say why
            return False
        return found is not None and found.metadata.get(STAMP) == stamp

    def _start(self, output: OutputFolder, once: str = "", keys: list[str] | None = None) -> None:
        """With `once`, a repeat starts nothing, even if the first batch was deleted."""
        url = output.inputs + (output.whole or "")
        with suppress(JobError):
            BatchService(self.services).open(
                self.tenant,
                Call(f"\n{url} {once}" if once else None),  # a key that no header can spell
                BatchInputSpec(recipe=self.recipe, keys=keys),
                input_url=url,
                output=output,
                webhook_url=self.recipe.webhook_url,
                completion_window=DEFAULT_WINDOW,
                keep_seconds=self.services.settings.bulk_retention_seconds,
            )


def stamp_of(version: str | None, recipe_digest: str) -> str:
    return short_digest(f"{version} {recipe_digest}")
