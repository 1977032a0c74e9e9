"""Which `lensq.json` applies to an object, and whether it still asks what it did."""

from functools import lru_cache

from lensq.data.grants import tenants_granted
from lensq.data.sinks.s3_folder import Watch, short_digest
from lensq.data.sources.files import in_recycle_bin, is_clutter
from lensq.grammar.trial import try_schema
from lensq.infra.s3 import S3Object, S3Path, S3RefusalError
from lensq.infra.settings import Settings
from lensq.protocol.errors import JobError
from lensq.protocol.recipe import MAX_RECIPE_BYTES, RECIPE_NAME, Recipe
from lensq.service.services import Services


class RecipeFinder:
    """Finds the nearest `lensq.json` above an object, and remembers where it looked."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._in = settings, lru_cache(4096)(self._look_in)

    def above(self, path: S3Path) -> S3Object | None:
        if not tenants_granted(self._settings, path):
            return None
        return next(filter(None, map(self._in, path.folders())), None)

    def _look_in(self, folder: S3Path) -> S3Object | None:
        if in_recycle_bin(folder.key):  # a deleted recipe, or a snapshot's copy, watches nothing
            return None
        path = S3Path(folder.bucket, folder.key + RECIPE_NAME)
        return path.head() if tenants_granted(self._settings, path) else None


def may_be_input(path: S3Path) -> bool:
    """Answers and recipes are .json, so passing over those rules out a loop."""
    return bool(path.name) and not path.key.lower().endswith(".json") and not is_clutter(path.name)


def still_asks(services: Services, watch: Watch) -> bool | None:
    """None while the recipe is broken, since nobody knows what it will ask."""
    path = S3Path.parse(watch.url)
    try:
        if (found := path.head()) is None or found.version == watch.version:
            return found is not None
        try_schema(recipe := Recipe.read(path.read(MAX_RECIPE_BYTES + 1)))
        return digest_of(services, recipe) == watch.digest
    except JobError, S3RefusalError:
        return None


def digest_of(services: Services, recipe: Recipe) -> str:
    return short_digest(f"{services.served(recipe.model)} {recipe.output} {recipe.question}")
