import io
import os
import signal

import httpx2
import psutil
import pytest
from PIL import Image

import lensq
from lensq.client import images
from lensq.infra.processes import python_module
from lensq.infra.sandbox import SandboxPool
from lensq.media import thumbnails
from lensq.media.document import MAX_PIXELS
from lensq.media.thumbnails import thumbnail_of
from lensq.protocol.errors import JobError
from tests.support.documents import pdf_of
from tests.support.samples import Picture, ask, encoded, for_api
from tests.support.service import GRANTED, IDLE

pytestmark = pytest.mark.slow

WIDE, TALL = Picture(200, 100), Picture(50, 100)


def results_of(client, inputs):
    """Where each row is, by name. Their answers do not matter, so none is waited for."""
    batch = client.submit_batch(inputs, prompt="Asked", model=IDLE)
    next(x for x in batch.progress() if x.status == "in_progress")
    batch.cancel()
    folder = f"{client.url}/v1/batches/{batch.id}/rows"
    return {x.custom_id: f"{folder}/{x.chunk}/{x.line}" for x in batch.lines()}


def seen(row, key="key", **asked):
    """The thumbnail's size, or the code of its error."""
    headers = {"Authorization": f"Bearer {key}"}
    answer = httpx2.get(f"{row}/thumbnail", params={"side": 60, **asked}, headers=headers)
    if answer.is_error:
        return answer.json()["error"]["code"]
    return Image.open(io.BytesIO(answer.content), formats=["JPEG"]).size


def test_a_row_shows_its_image_from_any_source_to_its_tenant_alone(service, s3, monkeypatch):
    monkeypatch.setattr(images, "INLINE_BYTES", len(TALL.png()))
    for key in ("acme/a.png", "acme-not/a.png"):
        s3.put_object(Bucket="photos", Key=key, Body=WIDE.png())
    tags = Image.Exif()
    tags[0x0112] = 6
    named = {
        "inline": TALL.png(),
        "uploaded": WIDE.png(),
        "turned": encoded(WIDE.image(), "JPEG", exif=tags),
        "s3": f"{GRANTED}/a.png",
        "pdf": pdf_of("", "/Rotate 90"),
        "forbidden": f"{GRANTED}-not/a.png",
        "text": b"text",
    }
    rows = [{"custom_id": name, "image": image} for name, image in named.items()]
    rows += [{"custom_id": "chat", "body": {"messages": for_api(ask(WIDE, "Or", TALL))}}, {}]
    rows = results_of(lensq.Client(service.keyed_url, "key"), rows)
    assert {name: seen(row) for name, row in rows.items()} == {
        "inline": (30, 60),
        "uploaded": (60, 30),
        "turned": (30, 60),
        "s3": (60, 30),
        "pdf": (60, 40),
        "forbidden": "image_forbidden",
        "text": "unsupported_image",
        "chat": (60, 30),
        None: "invalid_request",
    }
    assert seen(rows["pdf"], page=2) == (40, 60)
    assert seen(rows["chat"], image=1) == (30, 60)
    assert seen(rows["pdf"], page=3) == seen(rows["s3"], page=2) == "invalid_request"
    assert seen(rows["s3"], "other") == "batch_not_found"
    assert seen(rows["s3"], "wrong") == "invalid_api_key"
    assert seen(rows["s3"] + "00") == "row_not_found"
    asked = httpx2.get(rows["chat"], headers={"Authorization": "Bearer key"}).json()
    assert asked == {"custom_id": "chat", "text": "Or", "images": 2}


def test_an_object_that_has_changed_is_not_shown_beside_the_old_ones_answer(client, s3):
    s3.put_object(Bucket="photos", Key="changing/a.png", Body=WIDE.png())
    [row] = results_of(client, "s3://photos/changing").values()
    assert seen(row) == (60, 30)
    s3.put_object(Bucket="photos", Key="changing/a.png", Body=TALL.png())
    assert seen(row) == "image_changed"


def test_a_decoder_has_bounded_memory_and_one_that_hangs_costs_one_thumbnail(monkeypatch):
    command, limit = python_module(thumbnails.__name__), thumbnails.MEMORY_BYTES
    monkeypatch.setattr(
        thumbnails, "_sandboxes", SandboxPool(1, command, thumbnails.REPLIES, limit)
    )
    before = psutil.Process().children()
    drawn = thumbnail_of(WIDE.png(), 1, 60)
    [child] = [x for x in psutil.Process().children() if x not in before]
    assert child.rlimit(psutil.RLIMIT_DATA)[0] == 3 * 2**30
    os.kill(child.pid, signal.SIGSTOP)
    monkeypatch.setattr(thumbnails, "SECONDS", 0.1)
    with pytest.raises(JobError, match="too much time"):
        thumbnail_of(TALL.png(), 1, 60)
    monkeypatch.setattr(thumbnails, "SECONDS", 60)
    assert not child.is_running()
    assert thumbnail_of(WIDE.png(), 1, 60) == drawn


def test_the_largest_transparent_image_fits_the_decoders_memory(monkeypatch):
    monkeypatch.setattr(thumbnails, "SECONDS", 300)
    largest = encoded(Image.new("RGBA", (15_000, MAX_PIXELS // 15_000)), "PNG")
    assert Image.open(io.BytesIO(thumbnail_of(largest, 1, 150))).size == (150, 140)
