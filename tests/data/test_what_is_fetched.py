from lensq.data.fetch import ImageFetcher
from lensq.infra.settings import LOCAL_TENANT, Settings
from lensq.protocol.recipe import Recipe
from tests.support.http_mock import MockServer


def test_a_link_in_a_text_is_never_fetched(monkeypatch):
    with MockServer() as server:
        monkeypatch.setenv("LENSQ_TRUSTED_HOSTS", f'["{server.host}"]')
        sources = ImageFetcher(Settings(), LOCAL_TENANT)
        text = f'![a]({server.url}/a.png) <img src="{server.url}/b.png"> {server.url}/c.png'
        assert sources.fetch(Recipe(prompt=text).request("data:,own")) == [b"own"]
    assert not server.received


def test_an_object_that_is_overwritten_is_read_afresh(s3, bucket):
    sources, request = ImageFetcher(Settings(), LOCAL_TENANT), Recipe().request(f"s3://{bucket}/a")
    for body in (b"first", b"other"):
        s3.put_object(Bucket=bucket, Key="a", Body=body)
        assert sources.fetch(request) == [body]
