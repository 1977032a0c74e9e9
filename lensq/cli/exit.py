"""How a command ends: its exit code, and a message in place of a traceback."""

import os
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import typer

SOME_FAILED, COULD_NOT_RUN, INTERRUPTED, READER_LEFT = 1, 2, 130, 141


def end(all_well: bool) -> NoReturn:
    raise typer.Exit(0 if all_well else SOME_FAILED)


def interrupt_on_kill() -> None:
    """SIGTERM acts as Ctrl-C does, also in a script's background job, which ignores SIGINT."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


@contextmanager
def explained() -> Iterator[None]:
    """Errors that the user can act on end the command with a message."""
    try:
        from lensq.cli.config import EXPLAINED
        from lensq.client.errors import LensqError

        try:
            yield
        except BrokenPipeError:  # as after `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise typer.Exit(READER_LEFT) from None
        except (*EXPLAINED, LensqError) as error:
            typer.echo(f"lensq: {_message(error)}", err=True)
            raise typer.Exit(COULD_NOT_RUN) from error
        except typer.Exit, typer.Abort, typer.BadParameter:
            raise
        except Exception as error:
            traceback.print_exc()
            typer.echo("lensq: that is a fault in lensq; please report the lines above", err=True)
            raise typer.Exit(COULD_NOT_RUN) from error
    except KeyboardInterrupt:
        raise typer.Exit(INTERRUPTED) from None


def _message(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if getattr(error, "code", None) == "batch_not_found":
        return f"{error}; `lensq batches list` shows yours"
    return str(error)
