"""What all commands share: strict parsing, exit codes, and a message in place of a traceback."""

import os
import signal
import sys
import traceback
from collections import Counter
from typing import Any, NoReturn

import typer
from typer.core import TyperCommand

SOME_FAILED, COULD_NOT_RUN, READER_LEFT = 1, 2, 141  # Typer itself exits with 130 on Ctrl-C


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Refuses an option that is given twice, where Click would keep only the last."""
        _, _, given = self.make_parser(ctx).parse_args(args=[*args])
        for option, times in Counter(given).items():
            if times > 1 and not option.multiple:
                names = "/".join([*option.opts, *option.secondary_opts])
                ctx.fail(f"{names} was given {times} times; give it once")
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        """Errors that the user can act on end the command with a message."""
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # as after `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise typer.Exit(READER_LEFT) from None
        except typer.Exit, typer.Abort, typer.BadParameter, KeyboardInterrupt:
            raise
        except _explained() as error:
            typer.echo(f"lensq: {_message(error)}", err=True)
            raise typer.Exit(COULD_NOT_RUN) from error
        except Exception as error:
            traceback.print_exc()
            typer.echo("lensq: that is a fault in lensq; please report the lines above", err=True)
            raise typer.Exit(COULD_NOT_RUN) from error


def end(all_well: bool) -> NoReturn:
    raise typer.Exit(0 if all_well else SOME_FAILED)


def interrupt_on_kill() -> None:
    """SIGTERM acts as Ctrl-C does, also in a script's background job, which ignores SIGINT."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def _explained() -> tuple[type[Exception], ...]:
    """Imported only once there is an error, since most commands need few of these modules."""
    from lensq.cli.config import CommandError
    from lensq.client import LensqError
    from lensq.infra.redis.client import QueueError
    from lensq.infra.store.base import StoreError
    from lensq.protocol.errors import JobError
    from lensq.run.work import RunError
    from lensq.workers.child import WorkerError

    ours = CommandError, LensqError, JobError, RunError, WorkerError
    return *ours, QueueError, StoreError, OSError


def _message(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if getattr(error, "code", None) == "batch_not_found":
        return f"{error}; `lensq batches list` shows yours"
    return str(error)
