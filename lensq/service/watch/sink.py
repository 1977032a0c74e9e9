"""A watched folder's answers.

Each answer has a stamp in its metadata, which changes with the input's version and with the recipe.
An input whose answer has the current stamp is not answered again.
"""

from lensq.data.grants import Grants
from lensq.data.sinks.s3_folder import OutputFolder, S3FolderSink, short_digest
from lensq.infra.s3 import S3Object, S3Path, S3RefusalError
from lensq.service.services import Services
from lensq.service.watch.recipes import still_asks

STAMP = "lensq-stamp"


class WatchedFolderSink(S3FolderSink):
    """Drops an answer if its input or its recipe has changed since the batch was planned."""

    def __init__(self, services: Services, output: OutputFolder, grants: Grants) -> None:
        super().__init__(output, grants)
        self._services, self._digest = services, output.watch.digest if output.watch else ""

    def _is_wanted(self, url: str, version: str | None, old: S3Object | None) -> bool:
        stamp, watch = self._stamp(version), self.output.watch
        if old and old.metadata.get(STAMP) == stamp:
            return False
        found = S3Path.parse(url).look()
        if found is None or stamp_of(found.version, self._digest) != stamp:
            return False
        return not (old and watch) or bool(still_asks(self._services, watch))

    def _metadata(self, url: str, version: str | None, succeeded: bool) -> dict[str, str]:
        stamp = self._stamp(version) if succeeded else ""
        return super()._metadata(url, version, succeeded) | {STAMP: stamp}

    def _stamp(self, version: str | None) -> str:
        return self.output.stamp or stamp_of(version, self._digest)


def stamp_of(version: str | None, recipe_digest: str) -> str:
    return short_digest(f"{version} {recipe_digest}")


def has_answer(output: OutputFolder, url: str, stamp: str) -> bool:
    try:
        found = output.path_of(url).head()
    except S3RefusalError:  # writing there will say why
        return False
    return found is not None and found.metadata.get(STAMP) == stamp
