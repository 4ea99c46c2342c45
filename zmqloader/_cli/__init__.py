"""Defines the `zmqloader` command. Each of its subcommands is in the module of the same name.

- `options.py` has the options that several subcommands share.
- `contact_sheet.py` draws the image for `info --preview`.
- `dry_run.py` describes some samples for `pack --dry-run`.
"""

import signal
import sys
from typing import Any

import click

from zmqloader import ZmqLoaderError, __version__
from zmqloader._base.printing import printable_lines
from zmqloader._cli.check import check
from zmqloader._cli.doctor import doctor
from zmqloader._cli.info import info
from zmqloader._cli.keygen import keygen
from zmqloader._cli.merge import merge
from zmqloader._cli.pack import pack
from zmqloader._cli.run import run
from zmqloader._cli.serve import serve
from zmqloader._cli.status import status
from zmqloader._cli.verify import verify


class _Commands(click.Group):
    """The group of subcommands. It shows an expected error as a message, without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # Click exits quietly on this, as it should after `| head`.
        except (ZmqLoaderError, OSError) as error:
            raise click.ClickException(printable_lines(str(error))) from None


@click.group(
    cls=_Commands,
    commands=[pack, merge, info, verify, keygen, serve, status, doctor, run, check],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="zmqloader")
def main() -> None:
    """Pack datasets into stores, and serve batches to PyTorch over ZeroMQ."""
    # SIGTERM raises an exception as Ctrl-C does, so that workers and unfinished files are removed.
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # A file name may not be valid text.
