"""The manual's `python` and `sh` blocks, run in order as a reader would.

A block whose language is followed by a file's name is saved under that name.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.batch_driver import jsonl
from tests.support.documents import pdf_of
from tests.support.http_mock import SECRET
from tests.support.instant import instant_env
from tests.support.samples import Picture, ask, encoded, for_api

pytestmark = pytest.mark.slow

DOCS = Path(__file__).parents[2] / "docs"
BLOCK = re.compile(r"^```(\w+) ?(\S*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
HOW_TOS = [f"how-to/{path.name}" for path in sorted((DOCS / "how-to").iterdir())]
# What each page must print or write.
SHOWN = {
    "api.md": [r"\A(?!None).*\n"],
    "batches.md": ["BatchRequestCounts", '"object":"batch"'],
    "client.md": [r"^(cat|dog|none)$", r"^photos/cat.jpg \d\.\d+", "^completed 1 None$"],
    "how-to/caption-a-folder.md": ["1 from an earlier run", "^photos/cat.jpg,,60x40"],
    "how-to/extract-from-pdfs.md": ["page,supplier,date,total", "march.pdf,2,", "{'supplier': "],
    "how-to/move-from-openai-or-vllm.md": [r"completed +1/1 +0 +rows.jsonl"],
    "how-to/receive-webhooks.md": ["^batch.completed photos/cat.jpg (?!code=)"],
    "how-to/watch-a-bucket.md": [r"/lensq-events\n(?!None)"],
}


@pytest.fixture
def reader(service, s3, tmp_path, monkeypatch):
    """With the files and the buckets that the manual speaks of."""
    cat = encoded(Picture(60, 40).image(), "JPEG")
    body = {"messages": for_api(ask(Picture(8, 8), "Hi")), "max_tokens": 4}
    for name, content in {
        "photos/cat.jpg": cat,
        "invoices/march.pdf": pdf_of("", ""),
        "rows.jsonl": jsonl([{"custom_id": "a", "body": body}]),
        "openai.jsonl": jsonl([{"custom_id": "a", "body": body | {"model": "gpt-4o"}}]),
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    for bucket, key in [("bucket", "cat.jpg"), ("photos", "2026/cat.jpg"), ("scans", "a.jpg")]:
        s3.create_bucket(Bucket=bucket)
        s3.put_object(Bucket=bucket, Key=key, Body=cat)
    monkeypatch.chdir(tmp_path)
    for name, value in {
        "HOME": tmp_path,
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "LENSQ_URL": service.url,
        "LENSQ_MODELS": '["instant"]',  # for runs without a server
        **instant_env(tmp_path),
        "LENSQ_WEBHOOK_SECRET": SECRET,
    }.items():
        monkeypatch.setenv(name, str(value))


@pytest.mark.usefixtures("reader")
@pytest.mark.parametrize("page", dict.fromkeys([*SHOWN, *HOW_TOS]))
def test_the_examples_work(page, service, capfd):
    text, names = (DOCS / page).read_text().replace("http://127.0.0.1:8000", service.url), {}
    text = re.sub(r"(?<=127.0.0.1)(:|\", )9000", rf"\g<1>{service.hook_port}", text)
    for language, name, code in BLOCK.findall(text):
        if name:
            Path(name).write_text(code)
        elif language == "python":
            exec(compile(code, page, "exec"), names)
        elif language == "sh":
            subprocess.run(["bash", "-euc", code], check=True)
    shown = "".join([*capfd.readouterr(), *(path.read_text() for path in Path().glob("*.csv"))])
    assert [x for x in SHOWN[page] if not re.search(x, shown, re.MULTILINE)] == [], shown
