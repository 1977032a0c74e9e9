import io
import json
import random
from itertools import groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lensq.data.sources import jsonl as rows
from lensq.data.sources.formats import TableSource
from lensq.data.sources.jsonl import read_jsonl
from lensq.data.streams import as_stream
from lensq.protocol.errors import JobError
from lensq.protocol.recipe import Recipe
from lensq.protocol.row import BatchRow
from lensq.service.batches import ordering
from tests.support.batch_driver import jsonl, row

RUBRICS = [letter * 700 for letter in "abc"]


def read(data):
    return list(TableSource("a.jsonl", lambda: io.BytesIO(data), has_recipe=False).rows())


@given(
    st.lists(st.text("a\u2028\u2029\x85\x0c\r\n\ufeffé😀"), min_size=1, max_size=5),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n", " \t\r\n\r\n", "\n\ufeff"]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
    st.integers(1, 40),
)
def test_a_file_reads_the_same_however_it_was_saved_or_cut_into_parts(texts, end, encoding, size):
    written = [json.dumps(row(n, text), ensure_ascii=False) for n, text in enumerate(texts)]
    data = end.join(written).encode(encoding)
    parts = (data[start : start + size] for start in range(0, len(data), size))
    found = list(read_jsonl(as_stream(parts)))
    assert [x.body.messages[0].content[0].text for x in found] == texts


@pytest.mark.parametrize(
    ("line", "name", "code", "said"),
    [
        (b'{"custom_id": "x", "body": {', None, "invalid_json_line", "one whole JSON object"),
        (b"[1]", None, "invalid_json_line", "one whole JSON object"),
        (b"[" * 10_000, None, "invalid_json_line", "recursion"),
        (json.dumps(row("é"), ensure_ascii=False).encode("cp1252"), None, None, "not UTF-8"),
        (json.dumps(row("x")).encode("utf-16"), None, "invalid_json_line", "not UTF-8"),
        (b'{"body": {}}', None, "invalid_request", "custom_id"),
        (b'{"custom_id": "x"}', "x", "invalid_request", "either body or image_url"),
        (b'{"custom_id": "x", "image_url": "s3://a/b"}', "x", "invalid_request", "needs a recipe"),
        (jsonl([row("x") | {"url": "/v1/embeddings"}]), "x", "invalid_request", "url: "),
        (jsonl([row("x", max_token=5)]), "x", "unsupported_parameter", "max_token"),
        (jsonl([row("x", stream=True)]), "x", "invalid_request", "stream"),
        (jsonl([row("x", "y" * 20_000)]), None, "request_too_large", "at most"),
    ],
    ids=lambda x: "" if isinstance(x, bytes) else None,
)
def test_a_bad_line_is_refused_alone_with_its_number(line, name, code, said, monkeypatch):
    monkeypatch.setattr(rows, "MAX_ROW_CHARACTERS", 15_000)
    data = jsonl([row("a")]) + b"\n" + line.strip() + b"\n" + jsonl([row("b")])
    before, bad, after = read(data)
    assert (before.problem) is None
    assert (after.problem) is None
    assert after.line == 4
    assert bad.line == 3
    assert bad.custom_id == name
    assert bad.problem.code == (code or "invalid_json_line")
    assert said in bad.problem.message


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("start", ["", "\ufeff", "\ufeff\r\n"])
def test_a_file_in_a_wide_encoding_is_refused_as_a_whole(encoding, start):
    with pytest.raises(JobError, match="the file is not UTF-8 text; save it as UTF-8"):
        read((start + jsonl([row("a"), row("b")]).decode()).encode(encoding))


def planned(given):
    with ordering.Ordering() as order:
        for found in read(jsonl(given)):
            order.add(found)
        both = (order.refused_chunks(), order.chunks())
        return [[[*map(BatchRow.model_validate_json, x)] for x in chunks] for chunks in both]


def shuffled(given):
    return random.Random(0).sample(given, len(given))


def runs(chunks, position):
    """The stretches of rows whose names agree at `position`."""
    names = (x.custom_id.split()[position] for chunk in chunks for x in chunk)
    return [name for name, _ in groupby(names)]


@pytest.mark.parametrize("order", [1, -1], ids=["image first", "question first"])
def test_rows_that_share_an_image_run_together_in_one_chunk(order):
    given = [
        row(f"{image} {n}", *[f"s3://b/{image}", rubric][::order])
        for n, rubric in enumerate(RUBRICS)
        for image in range(100)
    ]
    _, chunks = planned(shuffled(given))
    assert len(runs(chunks, 0)) == sum(len(runs([chunk], 0)) for chunk in chunks) == 100


def test_rows_that_share_a_long_prefix_or_a_first_image_run_together():
    starts = [*RUBRICS, "s3://b/example", "s3://b/other-example"]
    given = [
        row(f"{n} {k}", start if "://" in start else f"{start} and {k}", f"s3://b/{n}-{k}")
        for n, start in enumerate(starts)
        for k in range(40)
    ]
    assert len(runs(planned(shuffled(given))[1], 0)) == len(starts)


def test_rows_that_share_nothing_keep_their_order_in_chunks_bounded_in_rows_and_bytes(monkeypatch):
    given = [row(n, "Look:", f"s3://b/{n}") for n in range(1100)]
    _, chunks = planned(given)
    assert [x.line for chunk in chunks for x in chunk] == list(range(1, 1101))
    assert max(map(len, chunks)) == ordering.CHUNK_ROWS
    monkeypatch.setattr(ordering, "CHUNK_BYTES", 600)
    assert max(map(len, planned(given)[1])) == 3


def test_the_second_row_with_a_name_is_refused():
    [[refused]], [chunk] = planned([row("a"), row("b"), row("a")])
    assert refused.line == 3
    assert refused.problem.message == "line 1 has the same custom_id"
    assert [x.custom_id for x in chunk] == ["a", "b"]


SCHEMA = {"type": "object", "properties": {"schema": {"type": "string"}}}


@pytest.mark.parametrize(
    "schema",
    [
        SCHEMA,
        {"name": "a", "strict": True, "schema": SCHEMA},
        {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}},
    ],
)
def test_a_recipe_reads_the_same_however_it_was_saved(schema):
    text = json.dumps({"prompt": "é", "schema": schema}, indent=2, ensure_ascii=False)
    recipe = Recipe.read(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert recipe.prompt == "é"
    assert recipe.schema_ == SCHEMA


@pytest.mark.parametrize(
    ("data", "said"),
    [
        ("{}".encode("utf-16"), "save it as UTF-8"),
        (b'{\n"prompt": "a",\n}', "trailing comma at line 3"),
        (b'{"promt": "a"}', "promt"),
        (b'{"labels": ["a", "b"], "schema": {}}', "cannot be combined"),
        (b"", "EOF"),
    ],
)
def test_a_broken_recipe_says_why(data, said):
    with pytest.raises(JobError, match=said):
        Recipe.read(data)
