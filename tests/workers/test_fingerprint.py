import asyncio
import hashlib
import shutil

import pytest

from lensq.infra.store.folder import FolderStore
from lensq.run.answer_cache import AnswerCache
from lensq.workers.child import WorkerError
from lensq.workers.engine_client import EngineClient
from lensq.workers.engine_process import fingerprint
from lensq.workers.engine_process.fingerprint import digest_of_files, system_fingerprint
from lensq.workers.model_choice import ModelChoice
from tests.support.batch_driver import answer


def test_it_changes_with_each_thing_that_changes_answers(monkeypatch):
    found = [
        system_fingerprint("a", "bfloat16", None),
        system_fingerprint("b", "bfloat16", None),
        system_fingerprint("a", "float32", None),
        system_fingerprint("a", "bfloat16+int8", None),
        system_fingerprint("a", "bfloat16", 5000),
    ]
    monkeypatch.setattr(fingerprint, "ANSWERS_VERSION", fingerprint.ANSWERS_VERSION + 1)
    assert len({*found, system_fingerprint("a", "bfloat16", None)}) == 6


def test_a_file_in_the_hubs_cache_counts_as_its_copy_in_a_folder(tmp_path):
    blob = tmp_path / "models--a--b" / "blobs" / hashlib.sha256(b"weights").hexdigest()
    blob.parent.mkdir(parents=True)
    blob.write_bytes(b"weights")
    (link := blob.parents[1] / "model.safetensors").symlink_to(blob)
    assert digest_of_files([link]) == digest_of_files([tmp_path / shutil.copy(link, tmp_path)])


@pytest.mark.slow
def test_a_copy_of_a_model_has_its_fingerprint_and_a_worker_ends_if_its_weights_change(
    tiny, tmp_path
):
    copy = shutil.copytree(tiny, tmp_path / "copy", copy_function=shutil.copy)
    (copy / "README.md").write_text("It changes no answer.")

    async def scenario():
        choices = (ModelChoice(model=str(x), device="cpu", dtype="float32") for x in (tiny, copy))
        first, second = map(EngineClient, choices)
        keepers = [asyncio.create_task(x.keep_running()) for x in (first, second)]
        assert (await first.loaded).fingerprint == (await second.loaded).fingerprint
        keepers[0].cancel()
        weights = bytearray((path := min(copy.glob("*.safetensors"))).read_bytes())
        weights[-2] ^= 1
        path.write_bytes(weights)
        second._child.process.stop()
        with pytest.raises(WorkerError, match="changed while in use"):
            await asyncio.wait_for(keepers[1], 300)

    asyncio.run(scenario())


@pytest.mark.parametrize(("reason", "is_cached"), [("max_tokens", True), ("context", False)])
def test_an_answer_that_a_worker_had_no_room_for_is_not_cached(tmp_path, reason, is_cached):
    cache, completion = AnswerCache(FolderStore(tmp_path), "question", "fp_1"), answer()
    completion.system_fingerprint, completion.choices[0].length_reason = "fp_1", reason
    cache.put("key", None, completion)
    assert (cache.get("key") is not None) == is_cached
