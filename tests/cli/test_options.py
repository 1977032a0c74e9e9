"""What the commands refuse before they do anything."""

from importlib.metadata import version

import pytest
import typer
from typer.testing import CliRunner

from lensq.cli.main import app

VALUES = {"--dtype": "float32", "--quantize": "int8", "--detail": "low", "--output": "a.csv"}


def single_valued(command, path=()):
    for name, inner in getattr(command, "commands", {}).items():
        yield from single_valued(inner, (*path, name))
    for option in command.params if path else ():
        if option.param_type_name == "option" and not (option.multiple or option.is_flag):
            yield " ".join(path), option.opts[0]


def refusal(*arguments):
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 2
    return result.stderr


@pytest.mark.parametrize(("command", "option"), [*single_valued(typer.main.get_command(app))])
def test_an_option_given_twice_is_refused(command, option):
    value = VALUES.get(option, "1")
    given = [*command.split(), option, value, f"{option}={value}", "--help"]  # so nothing starts
    assert "was given 2 times" in refusal(*given)


@pytest.mark.parametrize(
    "given", [["-o", "a.csv", "--output", "b.csv"], ["--format-hint", "--no-format-hint"]]
)
def test_two_spellings_of_one_option_are_refused(given):
    assert "was given 2 times" in refusal("run", "missing", *given)


def test_labels_may_be_given_many_times():
    assert "no such file" in refusal("run", "missing", "--label", "a", "--label", "b")


@pytest.mark.parametrize(
    "command", [["run", "missing"], ["batches", "results", "--url", "not a URL"]]
)
@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("x.parquet", "does not write .parquet"),
        ("x.json", "does not write .json"),
        ("x.csv.gz", "does not write .gz"),
        ("out/", "out/ is a folder"),
        ("out.csv/", "out.csv/ is a folder"),
        ("s3://bucket/x.csv", "is a URL"),
    ],
)
def test_an_output_that_lensq_does_not_write_is_refused(command, name, said):
    assert said in refusal(*command, "-o", name)


@pytest.mark.parametrize("name", ["a.jsonl", "A.CSV", "a.ndjson", "answers", "/dev/stdout", "-"])
def test_an_output_that_lensq_writes_is_taken(name):
    assert "no such file or folder as missing" in refusal("run", "missing", "-o", name)


def test_the_version_is_shown():
    assert CliRunner().invoke(app, ["--version"]).stdout == f"lensq {version('lensq')}\n"
