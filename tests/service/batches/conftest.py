import os

import pytest

from lensq.service.batches import advancing
from tests.support.batch_driver import connect


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    """No test here cuts the power, or has a worker to wait for."""
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(advancing, "STOP_SECONDS", 0)


@pytest.fixture
def services(tmp_path, redis_url):
    return connect(tmp_path, redis_url)
