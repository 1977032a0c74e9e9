"""A worker's engines, one on each device, and which of them takes a row."""

import asyncio
import subprocess
import sys
from dataclasses import replace

from lensq.media.source import ImageSource
from lensq.workers.child import WorkerError
from lensq.workers.engine_client import EngineClient
from lensq.workers.health import WorkerHealth
from lensq.workers.model_choice import Loaded, ModelChoice

MOST_AHEAD = 16  # rows that an engine may have over one with free seats, and keep its images
IMAGES, SAMPLED_BYTES = 4096, 1024
COUNT_GPUS = "import torch; print(torch.cuda.device_count())"


class EnginePool:
    loaded: Loaded  # of all the engines, once `load` has returned

    def __init__(self, choice: ModelChoice, devices: list[str], health: WorkerHealth) -> None:
        self.health = health
        self.engines = [EngineClient(choice.on(x, devices), health) for x in devices]
        self._homes: dict[int, EngineClient] = {}  # by image, the most recent last

    async def load(self) -> None:
        each = [await engine.loaded for engine in self.engines]
        if len({x.fingerprint for x in each}) > 1:
            found = ", ".join(f"{x.fingerprint} in {x.dtype} on {x.device}" for x in each)
            raise WorkerError(f"the engines would give different answers: {found}")
        self.loaded = replace(each[0], device=",".join(x.device for x in each))

    def engine_for(self, image: int | None) -> EngineClient:
        """The one that had this `image_key` last, and so has it cached; or else the least busy."""
        if len(self.engines) == 1:
            return self.engines[0]
        working = [engine for engine in self.engines if engine.is_working] or self.engines
        chosen = min(working, key=lambda engine: engine.rows)
        if image is not None:
            home = self._homes.pop(image, chosen)
            has_seats = chosen.rows < self.loaded.step_sequences
            if home in working and not (has_seats and home.rows - chosen.rows >= MOST_AHEAD):
                chosen = home
            self._homes[image] = chosen
            if len(self._homes) > IMAGES:
                del self._homes[next(iter(self._homes))]
        return chosen


def image_key(images: list[ImageSource]) -> int | None:
    """Of a sample of the first file's bytes. Two files with one key only share an engine."""
    if images and isinstance(file := images[0], bytes):
        return hash(file[:: len(file) // SAMPLED_BYTES + 1])
    return None


async def devices_of(choice: ModelChoice) -> list[str]:
    """A child counts the GPUs for `all`, since the supervisor never loads torch."""
    if choice.device != "all":
        return choice.device.split(",")
    command = [sys.executable, "-P", "-c", COUNT_GPUS]
    counted = await asyncio.to_thread(subprocess.run, command, stdout=subprocess.PIPE)
    if counted.returncode:
        raise WorkerError("the GPUs could not be counted; list them, as in cuda:0,cuda:1")
    return [f"cuda:{n}" for n in range(int(counted.stdout.split()[-1]))] or ["cpu"]
