"""The commands and their options. Each imports its work when it runs, so that --help is quick."""

import os
import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated, Literal

import typer

from lensq.cli import batch_commands
from lensq.cli.command import Command, end, interrupt_on_kill
from lensq.cli.options import (
    ApiKey,
    DataDir,
    Device,
    Dtype,
    Host,
    ModelOption,
    OutputOption,
    Overwrite,
    Port,
    Quantize,
)

app = typer.Typer(
    help="Run vision-language models over images, in bulk.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Rich takes longer to load than all the rest of --help
)
app.add_typer(batch_commands.app, name="batches", no_args_is_help=True)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"lensq {version('lensq')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


@app.command(cls=Command)
def run(
    inputs: Annotated[
        list[str], typer.Argument(help="Images, PDFs, folders or s3:// prefixes; or one .jsonl.")
    ],
    prompt: Annotated[str | None, typer.Option(help="Default: Describe this image.")] = None,
    schema: Annotated[
        Path | None, typer.Option(help="A JSON Schema file that each answer must follow.")
    ] = None,
    labels: Annotated[
        list[str] | None, typer.Option("--label", help="One for each answer that is allowed.")
    ] = None,
    detail: Annotated[
        Literal["low", "auto", "high"] | None, typer.Option(help="low is one tile.")
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="Default: 8192, or what the context leaves.")
    ] = None,
    max_pixels: Annotated[
        int | None, typer.Option(min=1, help="Shrink larger images to this area. Qwen only.")
    ] = None,
    format_hint: Annotated[
        bool | None,
        typer.Option(help="Tell the model the labels, or the schema's fields. Default: on."),
    ] = None,
    skip_special_tokens: Annotated[
        bool, typer.Option("--skip-special-tokens", help="Drop markup tokens from the text.")
    ] = False,
    chat_template_kwargs: Annotated[
        str | None, typer.Option(metavar="JSON", help='Such as {"enable_thinking": false}.')
    ] = None,
    repetition_penalty: Annotated[
        float | None, typer.Option(help="1 is none. Default: the checkpoint's.")
    ] = None,
    sample: Annotated[
        int | None, typer.Option(min=1, help="Try only this many, and estimate the whole.")
    ] = None,
    output: OutputOption = None,
    overwrite: Overwrite = False,
    url: Annotated[str | None, typer.Option(help="A lensq server to do the work.")] = None,
    api_key: ApiKey = None,
    data_dir: DataDir = None,
    model: ModelOption = None,
    dtype: Dtype = "auto",
    device: Device = None,
    quantize: Quantize = None,
) -> None:
    """Answer one prompt for each file or page. Run it again to resume."""
    from lensq.cli.config import CommandError, choose_model, read_recipe, read_settings
    from lensq.cli.progress import Progress, say
    from lensq.client import Client
    from lensq.data.sinks.columns import Columns
    from lensq.data.sinks.jsonl import JsonlSink
    from lensq.infra.settings import default_data_dir
    from lensq.run.driver import Run
    from lensq.run.local import LocalExecutor
    from lensq.run.remote import RemoteExecutor
    from lensq.run.work import Executor

    interrupt_on_kill()
    settings = read_settings()
    # It is also the worker's limit, so that no memory is reserved for larger images.
    settings.max_pixels = max_pixels = max_pixels or (None if url else settings.max_pixels)
    recipe = read_recipe(
        schema,
        chat_template_kwargs,
        prompt=prompt,
        labels=labels,
        detail=detail,
        max_tokens=max_tokens,
        max_pixels=max_pixels,
        format_hint=False if format_hint is False else None,  # on is the same as not given
        skip_special_tokens=skip_special_tokens or None,
        repetition_penalty=repetition_penalty,
    )
    progress = Progress(shares_screen=output is None or output.is_relative_to("/dev"))
    sink = output or JsonlSink(sys.stdout.buffer, Columns())
    driver = Run(inputs, recipe, data_dir or default_data_dir(), sink, overwrite, sample, progress)
    executor: Executor
    if url == "" or (url is None and api_key):
        raise CommandError("name the server with --url, such as http://127.0.0.1:8000")
    if url is None:
        if os.environ.get("LENSQ_URL"):
            say('This runs here, though LENSQ_URL is set; add --url "$LENSQ_URL" for the server')
        choice = choose_model(settings, model, device, dtype, quantize)
        executor = LocalExecutor(choice, settings)
    elif (device or "auto", dtype, quantize) == ("auto", "auto", None):
        executor = RemoteExecutor(Client(url, api_key), model)
    else:
        raise CommandError(
            "with --url, the server's workers choose --device, --dtype and --quantize"
        )
    with closing(executor):
        total = driver.execute(executor)
    if sample:
        say(progress.estimate(min(sample, total), total))
    end(all_well=not progress.failed)


@app.command(cls=Command)
def up(
    port: Port = 8000,
    host: Host = "127.0.0.1",
    data_dir: DataDir = None,
    model: ModelOption = None,
    dtype: Dtype = "auto",
    device: Device = None,
    quantize: Quantize = None,
) -> None:
    """Run the API, the tasks, a worker and a private Redis on this machine."""
    from lensq.cli.config import choose_model, read_settings
    from lensq.cli.up import run_all

    settings = read_settings()
    run_all(settings, choose_model(settings, model, device, dtype, quantize), host, port, data_dir)


@app.command(cls=Command)
def api(port: Port = 8000, host: Host = "127.0.0.1") -> None:
    """Serve the HTTP API."""
    from lensq.cli.roles import run_api

    run_api(host, port)


@app.command(cls=Command)
def worker(
    model: ModelOption = None,
    dtype: Dtype = "auto",
    device: Device = None,
    quantize: Quantize = None,
) -> None:
    """Take jobs from the queue and answer them. It runs an engine on each --device."""
    from lensq.cli.roles import run_worker

    run_worker(model, device, dtype, quantize)


@app.command(cls=Command)
def tasks() -> None:
    """Plan and finish batches, send webhooks, watch folders, and recover lost work."""
    from lensq.cli.roles import run_tasks

    run_tasks()
