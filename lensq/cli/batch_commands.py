"""The options of `lensq batches`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from lensq.cli.exit import end, explained, interrupt_on_kill
from lensq.cli.options import ApiKey, OutputOption, Overwrite, StrictCommand

if TYPE_CHECKING:
    from lensq.client import Client

app = typer.Typer(help="List, watch, cancel and retry a server's batches; fetch their results.")

Url = Annotated[
    str | None, typer.Option(help="The server. Default: LENSQ_URL, or http://127.0.0.1:8000.")
]
Id = Annotated[str, typer.Argument(metavar="ID")]
IdOrNewest = Annotated[str | None, typer.Argument(metavar="[ID]", help="Default: the newest.")]


@app.command("list", cls=StrictCommand)
def list_batches(
    limit: Annotated[int, typer.Option(min=1)] = 20,
    as_json: Annotated[bool, typer.Option("--json", help="A line of JSON for each.")] = False,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Show the newest batches."""
    with _connected(url, api_key) as client:
        from lensq.cli.batches import show_list

        show_list(client, limit, as_json)


@app.command(cls=StrictCommand)
def watch(batch_id: IdOrNewest = None, url: Url = None, api_key: ApiKey = None) -> None:
    """Show a batch's progress until it ends. Ctrl-C leaves it running."""
    with _connected(url, api_key) as client:
        from lensq.cli import batches

        end(batches.watch(batches.find(client, batch_id)))


@app.command(cls=StrictCommand)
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
    with _connected(url, api_key) as client:
        from lensq.cli.batches import find, write_results

        end(write_results(find(client, batch_id), output, overwrite, failed, not so_far))


@app.command(cls=StrictCommand)
def cancel(batch_id: Id, url: Url = None, api_key: ApiKey = None) -> None:
    """Stop a batch, and keep what is done."""
    with _connected(url, api_key) as client:
        typer.echo(f"{batch_id} is {client.batch(batch_id).cancel().status}", err=True)


@app.command(cls=StrictCommand)
def retry(batch_id: Id, url: Url = None, api_key: ApiKey = None) -> None:
    """Start a batch of another's failed rows, and print its id."""
    with _connected(url, api_key) as client:
        typer.echo(client.batch(batch_id).retry().id)


@app.command(cls=StrictCommand)
def delete(batch_id: Id, url: Url = None, api_key: ApiKey = None) -> None:
    """Stop a batch, and remove its rows and results."""
    with _connected(url, api_key) as client:
        client.batch(batch_id).delete()


@contextmanager
def _connected(url: str | None, api_key: str | None) -> Iterator[Client]:
    with explained():
        from lensq.client import Client

        interrupt_on_kill()
        with Client(url, api_key) as client:
            yield client
