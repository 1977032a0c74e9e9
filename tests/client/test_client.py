import io
import subprocess
import sys

import numpy as np
import pydantic
import pytest
from PIL import Image

import lensq
from lensq.client import batch as batch_module
from lensq.client import images
from lensq.data.fetch import _decode
from lensq.media.images import pictures_of
from tests.support.documents import tiff_of
from tests.support.samples import TOKENS, Picture, ask, encoded, expected_text, for_api
from tests.support.service import IDLE

PICTURES = [Picture(40, 30, seed, "low") for seed in (1, 3, 8)]
ASKED = {"prompt": "Hi", "detail": "low", "max_tokens": TOKENS}


class Flag(pydantic.BaseModel):
    ok: bool


@pytest.fixture
def texts(tiny):
    texts = [expected_text(tiny, picture, "Hi") for picture in PICTURES]
    assert len(set(texts)) == len(texts)
    return texts


def test_every_kind_of_image_gets_the_models_own_answer(client, texts, s3, tmp_path, monkeypatch):
    (path := tmp_path / "a.png").write_bytes(data := PICTURES[0].png())
    s3.put_object(Bucket="photos", Key="client/a.png", Body=data)
    kinds = [path, str(path), data, PICTURES[0].image(), "s3://photos/client/a.png"]
    jobs = [client.submit(image, **ASKED) for image in kinds]
    monkeypatch.setattr(images, "INLINE_BYTES", 10)
    jobs.append(client.submit(path, **ASKED))
    assert [job.wait().text for job in jobs] == [texts[0]] * 6


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "CMYK", "I;16"])
def test_a_pillow_image_is_seen_as_its_file_would_be(mode):
    tags = Image.Exif()
    tags[0x0112] = 6
    image = PICTURES[0].image().convert("L" if mode == "I;16" else mode).convert(mode)
    file = encoded(image, "JPEG" if mode in ("RGB", "CMYK") else "PNG", exif=tags)
    [sent] = pictures_of(_decode(images.url_of(Image.open(io.BytesIO(file)), None)))
    assert sent.size == (30, 40)
    assert np.array_equal(sent, next(pictures_of(file)))


def test_an_answer_has_its_json_its_model_or_its_labels(client):
    image = PICTURES[0].png()
    job = client.submit(image, schema=Flag, detail="low")
    answer = job.wait()
    assert answer.parsed == Flag(**answer.json) == client.job(job.id, Flag).wait().parsed
    answer = client.submit(image, labels=["a", "b"], detail="low").wait()
    assert max(answer.labels, key=answer.labels.get) == answer.text
    assert 0 < answer.label_coverage <= 1
    assert answer.system_fingerprint.startswith("fp_")
    with pytest.raises(TypeError, match="pydantic model"):
        answer.parsed  # noqa: B018


def test_each_way_to_get_no_answer_has_its_own_error(client, service):
    image, keyless = PICTURES[0].png(), lensq.Client(service.keyed_url)
    for kind, code, call in [
        (lensq.FailedError, "unsupported_image", lambda: client.submit(b"text").wait()),
        (
            lensq.FailedError,
            "unfinished_json",
            lambda: client.submit(image, schema=Flag, max_tokens=1).wait(),
        ),
        (lensq.RefusedError, "unsupported_parameter", lambda: client.submit(image, promt="Hi")),
        (lensq.RefusedError, "model_not_found", lambda: client.submit(image, model="gpt")),
        (lensq.RefusedError, "invalid_api_key", lambda: keyless.submit(image)),
        (lensq.RefusedError, "batch_not_found", lambda: client.batch("")),
        (lensq.RefusedError, "invalid_request", lambda: client.submit_batch([])),
        (lensq.FailedError, "empty_file", lambda: client.submit_batch("s3://photos/no").wait()),
    ]:
        with pytest.raises(kind) as raised:
            call()
        assert raised.value.code == code


def test_a_job_outlives_a_timeout_and_can_be_cancelled_and_deleted(client):
    job = client.submit(PICTURES[0].png(), model=IDLE, idempotency_key="once")
    with pytest.raises(TimeoutError, match="still queued"):
        job.wait(timeout=0)
    assert client.submit(PICTURES[0].png(), model=IDLE, idempotency_key="once").id == job.id
    assert job.cancel().status == "cancelled"
    with pytest.raises(lensq.FailedError, match="cancelled"):
        job.wait()
    job.delete()
    with pytest.raises(lensq.RefusedError, match="no such job"):
        job.refresh()


def test_a_batch_of_images_and_rows_gives_each_result_once_and_retries_the_failed(
    client, texts, s3, tmp_path, monkeypatch
):
    monkeypatch.setattr(batch_module, "PARTS", 1)
    (scan := tmp_path / "scan\udcff.tif").write_bytes(tiff_of(*(x.image() for x in PICTURES[:2])))
    body = {"messages": for_api(ask(PICTURES[1], "Hi")), "max_tokens": TOKENS}
    late, name = "s3://photos/client/late.png", f"{tmp_path}/scan\\udcff.tif"
    rows = [{"custom_id": "own", "image": PICTURES[2].image()}, {"custom_id": "chat", "body": body}]
    batch = client.submit_batch(iter([PICTURES[0].png(), scan, late, *rows]), **ASKED)
    found = [(x.input, x.page, x.error.code if x.error else x.text) for x in batch.results()]
    assert sorted(found) == [
        (name, 1, texts[0]),
        (name, 2, texts[1]),
        ("0", None, texts[0]),
        ("chat", None, texts[1]),
        ("own", None, texts[2]),
        (late, None, "image_unavailable"),
    ]
    s3.put_object(Bucket="photos", Key="client/late.png", Body=PICTURES[2].png())
    again = batch.retry()
    assert [(x.input, x.text) for x in again.results()] == [(late, texts[2])]
    batch.delete()
    ids = [x.id for x in client.batches()]
    assert again.id in ids
    assert batch.id not in ids


def test_a_batch_without_a_worker_says_so_and_can_be_cancelled(client, tmp_path):
    (tmp_path / "a.png").write_bytes(PICTURES[0].png())
    (tmp_path / ".DS_Store").touch()
    (tmp_path / "#recycle").mkdir()
    (tmp_path / "#recycle" / "old.png").write_bytes(PICTURES[0].png())
    (tmp_path / "self.png").symlink_to("self.png")
    batch = client.submit_batch(tmp_path, model=IDLE)
    skipped = [str(tmp_path / name) for name in ("#recycle", ".DS_Store", "self.png")]
    assert sorted(batch.skipped) == skipped
    assert next(x for x in batch.progress() if x.status == "in_progress").workers == 0
    assert list(batch.results(wait=False)) == []
    with pytest.raises(TimeoutError):
        batch.wait(timeout=0)
    batch.cancel()
    [row] = batch.results()
    assert row.input == str(tmp_path / "a.png")
    assert row.error.code == "batch_cancelled"


@pytest.mark.parametrize(
    ("use", "unwanted"),
    [
        ("import lensq; lensq.Client", "torch boto3 redis numpy fastapi celery"),
        ("import lensq.cli.main", "pydantic httpx2 rich"),
        ("import lensq.cli.up", "boto3 fastapi httpx2 numpy"),
    ],
)
def test_the_client_and_the_help_load_little(use, unwanted):
    script = f"import sys; {use}; print(*set(sys.modules) & set(sys.argv))"
    assert subprocess.check_output([sys.executable, "-c", script, *unwanted.split()]) == b"\n"
