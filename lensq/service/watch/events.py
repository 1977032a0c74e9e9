"""From new objects in a bucket to the rows that need an answer.

An event only says where to look. What counts is the object as it is now, so the order and number
of events do not matter. `batches/taken/<tenant>/<digest>` names the batch that has one upload.
"""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache

from lensq.data.grants import tenants_granted
from lensq.data.sources.files import in_recycle_bin, is_clutter
from lensq.data.sources.formats import is_table
from lensq.infra.s3 import S3Object, S3Path
from lensq.infra.s3_events import S3Events
from lensq.infra.settings import Settings
from lensq.infra.store.base import StoreError
from lensq.infra.threads import map_ahead
from lensq.protocol.recipe import RECIPE_NAME, Recipe
from lensq.service.batches.outputs import has_answer, stamp_of
from lensq.service.batches.records import BatchHeader
from lensq.service.services import Services
from lensq.service.watch.folder import WatchedFolder

log = logging.getLogger(__name__)

TAKEN = "batches/taken"


class _Recipes:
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


def take_burst(services: Services, events: S3Events) -> None:
    """A message is deleted once its work is in the store. One folder's trouble delays no other."""
    messages, recipes = events.burst(), _Recipes(services.settings)
    failed, found, uploads = set[S3Path](), {}, defaultdict[S3Path, list[S3Path]](list)
    for path in dict.fromkeys(path for message in messages for path in message.created):
        try:
            if (path.name == RECIPE_NAME or _may_be_input(path)) and (at := recipes.above(path)):
                found[at.path] = at
                uploads[at.path].append(path)
        except StoreError as error:
            log.warning("the event for %s will come again: %s", path, error)
            failed.add(path)
    for recipe, paths in uploads.items():
        try:
            if folder := WatchedFolder.open(services, found[recipe]):
                _start_work(folder, found[recipe], paths)
        except StoreError as error:
            log.warning("the events under %s will come again: %s", recipe, error)
            failed.update(paths)
    events.delete([message for message in messages if failed.isdisjoint(message.created)])


def _start_work(folder: WatchedFolder, recipe: S3Object, paths: list[S3Path]) -> None:
    if recipe.path in paths:
        folder.answer_all(recipe.version)
    for path in paths:
        name = str(path).removeprefix(folder.output.inputs)
        if is_table(name) and not is_clutter(name) and (found := path.look()):
            folder.run_file(found)
    if keys := [x.key for x in paths if _may_be_input(x) and not is_table(x.key)]:
        folder.answer(keys)


def unanswered(
    services: Services, header: BatchHeader, recipe: Recipe, objects: Iterator[S3Object]
) -> Iterator[S3Object]:
    """Those that are this batch's to answer. A .jsonl among them starts its own batch."""
    output, watch, recipes = header.output, header.watch, _Recipes(services.settings)
    assert output
    assert watch

    def take(found: S3Object) -> S3Object | None:
        url, nearest = str(found.path), _may_be_input(found.path) and recipes.above(found.path)
        if not nearest or str(nearest.path) != watch.url:
            return None
        if is_table(url):
            WatchedFolder(services, header.tenant, recipe, output).run_file(found)
            return None
        if has_answer(output, url, stamp_of(found.version, watch.digest)):
            return None
        upload = hashlib.sha256(f"{url} {found.version} {watch.version}".encode()).hexdigest()
        key, ours = f"{TAKEN}/{header.tenant}/{upload}", header.id.encode()
        return (
            found if services.store.create(key, ours) or services.store.get(key) == ours else None
        )

    return filter(None, map_ahead(take, objects, ahead=32))


def _may_be_input(path: S3Path) -> bool:
    """Answers and recipes are .json, so passing over those rules out a loop."""
    return bool(path.name) and not path.key.lower().endswith(".json") and not is_clutter(path.name)
