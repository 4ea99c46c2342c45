"""The `zmqloader` command."""

import signal
import sys
from typing import Any

import click

from zmqloader import ZmqLoaderError, __version__
from zmqloader._cli.doctor import doctor
from zmqloader._cli.info import info
from zmqloader._cli.keygen import keygen
from zmqloader._cli.pack import pack
from zmqloader._cli.run import run
from zmqloader._cli.serve import serve
from zmqloader._cli.status import status
from zmqloader._cli.verify import verify


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly on `| head`
        except (ZmqLoaderError, OSError) as error:
            raise click.ClickException(str(error)) from None


@click.group(
    cls=_Commands,
    commands=[pack, info, verify, keygen, serve, status, doctor, run],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="zmqloader")
def main() -> None:
    """Pack datasets, and serve batches to PyTorch over ZeroMQ."""
    # Unwind on SIGTERM as on Ctrl-C, so that workers and half-written files are cleared away.
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # file names need not be valid text
