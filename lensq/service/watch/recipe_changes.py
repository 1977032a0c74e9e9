"""Whether a watched folder's recipe still asks what a batch was started for."""

import hashlib

from lensq.grammar.trial import try_schema
from lensq.infra.s3 import S3Path, S3RefusalError
from lensq.protocol.errors import JobError
from lensq.protocol.recipe import MAX_RECIPE_BYTES, Recipe
from lensq.service.batches.records import Watch
from lensq.service.services import Services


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
    asked = f"{services.served(recipe.model)} {recipe.output} {recipe.question}"
    return hashlib.sha256(asked.encode()).hexdigest()[:32]
