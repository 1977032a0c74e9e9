"""Start batches for the objects that S3 reports as new.

An event only says where to look. What counts is the object as it is now, so the order and number
of events do not matter.
"""

import logging
from collections import defaultdict

from lensq.data.sources.files import is_clutter
from lensq.data.sources.formats import is_table
from lensq.infra.s3 import S3Object, S3Path
from lensq.infra.s3_events import S3Events
from lensq.infra.store.base import StoreError
from lensq.protocol.recipe import RECIPE_NAME
from lensq.service.services import Services
from lensq.service.watch.folder import WatchedFolder
from lensq.service.watch.recipes import RecipeFinder, may_be_input

log = logging.getLogger(__name__)


def take_burst(services: Services, events: S3Events) -> None:
    """A message is deleted once its work is in the store. One folder's trouble delays no other."""
    messages, recipes = events.burst(), RecipeFinder(services.settings)
    failed, found, uploads = set[S3Path](), {}, defaultdict[S3Path, list[S3Path]](list)
    for path in dict.fromkeys(path for message in messages for path in message.created):
        try:
            if (path.name == RECIPE_NAME or may_be_input(path)) and (at := recipes.above(path)):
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
            folder.run_table(found)
    if keys := [x.key for x in paths if may_be_input(x) and not is_table(x.key)]:
        folder.answer(keys)
