"""The options of `lensq batches`."""

from typing import TYPE_CHECKING, Annotated

import typer

from lensq.cli.command import Command, end, interrupt_on_kill
from lensq.cli.options import ApiKey, OutputOption, Overwrite

if TYPE_CHECKING:
    from lensq.client import Client

app = typer.Typer(help="List, watch, cancel and retry a server's batches; fetch their results.")

Url = Annotated[
    str | None, typer.Option(help="The server. Default: LENSQ_URL, or http://127.0.0.1:8000.")
]
Id = Annotated[str, typer.Argument(metavar="ID")]
IdOrNewest = Annotated[str | None, typer.Argument(metavar="[ID]", help="Default: the newest.")]


@app.command("list", cls=Command)
def list_batches(
    limit: Annotated[int, typer.Option(min=1)] = 20,
    as_json: Annotated[bool, typer.Option("--json", help="A line of JSON for each.")] = False,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Show the newest batches."""
    from lensq.cli.batches import show_list

    with _connect(url, api_key) as client:
        show_list(client, limit, as_json)


@app.command(cls=Command)
def watch(batch_id: IdOrNewest = None, url: Url = None, api_key: ApiKey = None) -> None:
    """Show a batch's progress until it ends. Ctrl-C leaves it running."""
    from lensq.cli import batches

    with _connect(url, api_key) as client:
        end(batches.watch(batches.find(client, batch_id)))


@app.command(cls=Command)
def results(
    batch_id: IdOrNewest = None,
    output: OutputOption = None,
    overwrite: Overwrite = False,
    failed: Annotated[bool, typer.Option("--failed", help="Only the rows that failed.")] = False,
    so_far: Annotated[bool, typer.Option("--so-far", help="Do not wait for the rest.")] = False,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Write a line for each of a batch's rows."""
    from lensq.cli.batches import find, write_results

    with _connect(url, api_key) as client:
        end(write_results(find(client, batch_id), output, overwrite, failed, not so_far))


@app.command(cls=Command)
def cancel(batch_id: Id, url: Url = None, api_key: ApiKey = None) -> None:
    """Stop a batch, and keep what is done."""
    with _connect(url, api_key) as client:
        typer.echo(f"{batch_id} is {client.batch(batch_id).cancel().status}", err=True)


@app.command(cls=Command)
def retry(batch_id: Id, url: Url = None, api_key: ApiKey = None) -> None:
    """Start a batch of another's failed rows, and print its id."""
    with _connect(url, api_key) as client:
        typer.echo(client.batch(batch_id).retry().id)


@app.command(cls=Command)
def delete(batch_id: Id, url: Url = None, api_key: ApiKey = None) -> None:
    """Stop a batch, and remove its rows and results."""
    with _connect(url, api_key) as client:
        client.batch(batch_id).delete()


def _connect(url: str | None, api_key: str | None) -> Client:
    from lensq.client import Client

    interrupt_on_kill()
    return Client(url, api_key)
