import base64
from urllib.parse import quote, quote_from_bytes

import pytest
from botocore.awsrequest import AWSResponse
from hypothesis import given
from hypothesis import strategies as st

from lensq.data.fetch import ImageFetcher
from lensq.infra import s3 as s3_module
from lensq.infra.settings import LOCAL_TENANT, Settings
from lensq.protocol.errors import JobError
from lensq.protocol.recipe import Recipe

LOCAL = ImageFetcher(Settings(store="s3://photos/lensq"), LOCAL_TENANT)
GRANTS = {"api_keys": ["k"], "s3_prefixes": ["s3://photos/acme", "s3://shared/"]}
ACME = ImageFetcher(Settings(store="s3://shared/lensq/", tenants={"acme": GRANTS}), "acme")


def fetch(url, sources=LOCAL):
    return sources.fetch(Recipe().request(url))[0]


@given(st.binary(max_size=200))
def test_every_spelling_of_a_data_url_gives_the_same_bytes(data):
    plain = base64.b64encode(data).decode()
    for url in [
        f"data:image/png;base64,{plain}",
        f"data:image/jpeg;charset=utf-8;base64,{plain}",
        f"DATA:IMAGE/JPG;BASE64,{plain.rstrip('=')}",
        f" data:;base64,{base64.encodebytes(data).decode()}\r\n",
        f"data:image/png;base64,{base64.urlsafe_b64encode(data).decode()}",
        f"data:image/png;base64,{quote(plain, safe='')}",
        f"data:image/png,{quote_from_bytes(data)}",
    ]:
        assert fetch(url) == data


@pytest.mark.parametrize(
    "url",
    [
        "data:image/png;base64",
        "data:image/png;base64,PAYLOAD*",
        "data:image/png;base64,PAYLOADXY",
        "PAYLOAD=",
        "/tmp/PAYLOAD.png",
        "file:///tmp/PAYLOAD.png",
        "https://[/PAYLOAD.png",
        "s3://PAYLOAD",
    ],
)
def test_other_urls_are_refused_by_place_and_not_echoed(url):
    with pytest.raises(JobError, match=r"^messages\[0\].content\[0\]: ") as refusal:
        LOCAL.check(Recipe().request(url))
    assert refusal.value.code == "invalid_image_url"
    assert "PAYLOAD" not in refusal.value.message


@pytest.mark.parametrize(
    ("sources", "url", "allowed"),
    [
        (ACME, "s3://photos/acme/a b.jpg", True),
        (ACME, "s3://photos/acme//a.jpg", True),
        (ACME, "s3://shared/lensq-not/a.jpg", True),
        (ACME, "s3://photos/acme-private/a.jpg", False),
        (ACME, "s3://photos/acme/../other/a.jpg", False),
        (ACME, "s3://photos//acme/a.jpg", False),
        (ACME, "s3://photos2/acme/a.jpg", False),
        (ACME, "s3://shared/lensq/results/other/job", False),
        (ACME, "s3://shared//lensq/results/other/job", False),
        (ACME, "s3://shared/./lensq/results/other/job", False),
        (LOCAL, "s3://anything/a.jpg", True),
        (LOCAL, "s3://photos/lensq/open/x", False),
        (ImageFetcher(Settings(tenants={}), LOCAL_TENANT), "s3://anything/a.jpg", False),
        (ImageFetcher(Settings(), "acme"), "s3://anything/a.jpg", False),
    ],
)
def test_s3_reads_stay_inside_the_grant_and_out_of_the_store(sources, url, allowed):
    if allowed:
        assert sources.check(Recipe().request(url)) is None
        return
    for attempt in (sources.check, sources.fetch):
        with pytest.raises(JobError, match="outside this tenant's S3 prefixes"):
            attempt(Recipe().request(url))


def test_s3_objects_are_fetched_up_to_the_limit(s3, bucket, monkeypatch):
    monkeypatch.setattr("lensq.data.fetch.MAX_IMAGE_BYTES", 10)
    for key, size in [("a b+é%20.jpg", 10), ("large", 11)]:
        s3.put_object(Bucket=bucket, Key=key, Body=b"x" * size)
    assert fetch(f"s3://{bucket}/a b+é%20.jpg") == b"x" * 10
    for url, cause in [
        (f"s3://{bucket}/large", "at most"),
        (f"s3://{bucket}/missing", "NoSuchKey"),
        ("s3://no-such-bucket/a", "NoSuchBucket"),
        ("s3://no such bucket/a", "InvalidName"),
    ]:
        with pytest.raises(JobError, match=cause):
            fetch(url)


@pytest.mark.parametrize("failures", [3, 4])
def test_a_failing_s3_is_tried_a_few_times_and_then_named(s3, bucket, monkeypatch, failures):
    s3.put_object(Bucket=bucket, Key="a", Body=b"x")
    monkeypatch.setattr("lensq.data.fetch.RETRY_SECONDS", (0, 0, 0))
    answer = {"Error": {"Code": "ExpiredToken"}, "ResponseMetadata": {"HTTPStatusCode": 400}}
    answers = [(AWSResponse("", 400, {}, None), answer)] * failures
    with s3_module.s3() as client:
        client.meta.events.register(
            "before-call.s3.GetObject", lambda **_: answers.pop() if answers else None
        )
    if failures > 3:
        with pytest.raises(JobError, match="ExpiredToken"):
            fetch(f"s3://{bucket}/a")
    assert fetch(f"s3://{bucket}/a") == b"x"
