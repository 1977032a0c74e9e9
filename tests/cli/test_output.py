import csv
import io
import json
import re
from contextlib import nullcontext

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lensq.cli.progress import Progress, say
from lensq.client import Answer
from lensq.data.sinks.columns import Columns
from lensq.data.sinks.csv import CsvSink
from lensq.data.sinks.jsonl import FIRST_FIELDS
from lensq.protocol.answer_line import AnswerLine, require_whole_json
from lensq.protocol.errors import Problem
from lensq.protocol.recipe import Recipe
from lensq.protocol.result_line import ResultLine
from lensq.run.output import OutputFile
from lensq.run.work import RunError
from tests.support.batch_driver import answer

NAMES = ["=a\n\udcff.png", "b.png"]


@pytest.fixture(params=["out.jsonl", "out.csv"])
def path(request, tmp_path):
    path = tmp_path / request.param
    with OutputFile(path, "question", False, say).open(Columns()) as lines:
        for name in NAMES:
            lines.write(AnswerLine(input=name, text="x", finish_reason="stop"))
        lines.write(AnswerLine(input="bad.png", error=Problem(code="a", message="b")))
    return path


@pytest.mark.parametrize(
    ("question", "inputs", "said"),
    [
        ("question", [*NAMES, "new.png"], None),
        ("another", NAMES, "another prompt"),
        ("question", NAMES[:1], "an answer for b.png"),
    ],
)
def test_an_output_is_replaced_only_if_its_answers_come_again(path, question, inputs, said, capsys):
    if said:
        with pytest.raises(RunError, match=f"{said}.*--overwrite"):
            OutputFile(path, question, False, say).check(inputs)
    (output := OutputFile(path, question, bool(said), say)).check(inputs)
    with output.open(Columns()):
        assert "Replacing" in capsys.readouterr().err


@pytest.mark.parametrize(("answered_by", "is_same"), [("a", True), ("b", False), ("ab", False)])
def test_an_output_is_replaced_only_by_the_one_model_that_gave_its_answers(
    path, answered_by, is_same
):
    with OutputFile(path, "question", True, say).open(Columns(), "a") as lines:
        for fingerprint in answered_by:
            lines.write(AnswerLine(input="a", text="x", system_fingerprint=fingerprint))
    refused = pytest.raises(RunError, match=r"another model.*--overwrite")
    output = OutputFile(path, "question", False, say)
    with nullcontext() if is_same else refused, output.open(Columns(), "a"):
        pass
    assert ("x" in path.read_text().replace("text", "")) != is_same


def test_a_sheet_with_only_the_first_versions_columns_is_an_earlier_output(tmp_path):
    text = "input,page,total,text,finish_reason,error\r\na,,1,x,stop,\r\nb,,,,,broken\r\n"
    (path := tmp_path / "out.csv").write_text(text, "utf-8-sig")
    assert list(CsvSink.answered_in(io.BytesIO(text.encode()))) == ["a"]
    with pytest.raises(RunError, match="another version of lensq"):
        OutputFile(path, "question", False, say).check(["a"])


def test_coverage_reasoning_and_the_reason_for_a_cut_reach_the_line_the_sheet_and_the_client():
    completion = answer("a")
    assert list(AnswerLine.of("a", None, completion, False).model_dump()) == FIRST_FIELDS
    [choice] = completion.choices
    choice.label_coverage, choice.length_reason = 0.25, "context"
    choice.message.reasoning_content = "Hm"
    more = {"label_coverage": 0.25, "reasoning_content": "Hm", "length_reason": "context"}
    line = AnswerLine.of("a", None, completion, False)
    assert json.loads(line.dumps()).items() >= more.items()
    assert vars(Answer.of(line, completion, None)).items() >= more.items()
    assert list(sheet({"labels": ["a", "b"]}, **more).items())[-4:] == [
        ("error", ""),
        ("length_reason", "context"),
        ("reasoning_content", "Hm"),
        ("label_coverage", "0.25"),
    ]


def summary(lines, capsys):
    (progress := Progress()).expect(len(lines))
    with progress.answering():
        for line in lines:
            progress.count(line, resumed=False)
    return capsys.readouterr().err


@pytest.mark.parametrize(("low", "is_said"), [(2, False), (3, True)])
def test_the_summary_says_when_coverage_is_low_on_a_fifth_of_the_rows(low, is_said, capsys):
    lines = [AnswerLine(input="a", label_coverage=x) for x in [0.49] * low + [0.5] * (15 - low)]
    assert (f"below 0.5 on {low} of 15 rows" in summary(lines, capsys)) == is_said


@pytest.mark.parametrize("is_json", [False, True])
@pytest.mark.parametrize(
    ("reason", "said"),
    [("max_tokens", "raise --max-tokens"), ("repetition", "a loop"), ("context", "context")],
)
def test_the_summary_says_why_rows_were_cut_off(reason, said, is_json, capsys):
    completion = answer("{")
    completion.choices[0].finish_reason, completion.choices[0].length_reason = "length", reason
    outcome = require_whole_json(completion) if is_json else completion
    last = summary([AnswerLine.of("a", None, outcome, is_json)] * 2, capsys).splitlines()[-1]
    assert re.match(f"2 cut off .*{said}", last)


def test_the_summary_names_a_row_that_has_no_name_by_its_line(capsys):
    error = Problem(code="invalid_json_line", message="no JSON")
    line = ResultLine(id="", custom_id=None, error=error, line=7, chunk=0).as_answer()
    assert "The first to fail was line 7: no JSON" in summary([line], capsys)


def test_a_run_that_fails_before_its_first_line_leaves_the_output_as_it_was(path):
    before = path.read_bytes()
    with pytest.raises(RunError), OutputFile(path, "question", False, say).open(Columns()):
        raise RunError("the server refused")
    assert path.read_bytes() == before


def test_two_runs_cannot_write_one_output(path):
    output = OutputFile(path, "question", False, say)
    with output.open(Columns()), pytest.raises(RunError, match="another run"):
        output.open(Columns()).__enter__()


def sheet(recipe, **line):
    file = io.BytesIO()
    CsvSink(file, Columns.of(Recipe(**recipe))).write(AnswerLine(**{"input": "a"} | line))
    return next(csv.DictReader(io.StringIO(file.getvalue().decode("utf-8-sig"), newline="")))


class Part(pydantic.BaseModel):
    text: str
    total: float
    paid: bool | None
    parts: list[Part]


def test_each_field_of_a_schema_or_each_label_has_a_column():
    found = {"text": "é", "total": -1.5, "paid": None, "parts": [{"a": 1}]}
    assert sheet({"schema": Part.model_json_schema()}, json_=found, page=2) == {
        "input": "a",
        "page": "2",
        "json.text": "é",
        "total": "-1.5",
        "paid": "",
        "parts": '[{"a": 1}]',
        "text": "",
        "finish_reason": "",
        "error": "",
        "length_reason": "",
        "reasoning_content": "",
    }
    assert sheet({"labels": ["a", "b"]}, labels={"a": 0.25, "b": 0.75})["labels.b"] == "0.75"


@given(st.text('=+-@ \t\r\n,;"a1\uff1d', min_size=1))
def test_text_never_becomes_a_formula_or_leaves_its_cell(text):
    found = sheet({"schema": {"properties": {text: {}}}}, input=text, text=text, json_={text: text})
    [(name, field)] = list(found.items())[2:-5]
    for cell in (name, field, found["input"], found["text"]):
        assert cell.removeprefix("'") == text
        assert not cell.lstrip().startswith(tuple("=+-@\uff1d"))
