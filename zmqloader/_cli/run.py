"""Defines `zmqloader run`, which starts a program with `zmqloader.install()` already in effect.

`check` takes the same arguments, through `program_command` and `prepare_program`.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import click
from click.core import ParameterSource

from zmqloader._cli.options import key_file_option
from zmqloader._client.discovery import key_for
from zmqloader._trainer.install import WORKERS_VARIABLE, child_environment, read_pools


class _RunCommand(click.Command):
    """A command that accepts `-m MODULE` in place of a script, as `python` does."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Insert `--` before `-m`, so that click leaves everything from there to the program."""
        position = 0
        while position < len(args) and args[position].startswith("--") and args[position] != "--":
            position += 1 if "=" in args[position] or args[position] == "--encrypt" else 2
        if args[position : position + 1] == ["-m"]:
            args = [*args[:position], "--", *args[position:]]
        return super().parse_args(ctx, args)


_PARAMETERS = [
    click.option(
        "--seeding",
        type=click.Choice(["worker", "batch", "sample"]),
        default="worker",
        show_default=True,
        help="'worker' gives the same batches as DataLoader. 'batch' gives batches that do not "
        "depend on the number of workers. 'sample' gives samples that do not depend on the batch "
        "size or the number of ranks either.",
    ),
    click.option(
        "--workers",
        type=click.Choice(["auto"]),
        help="Give each loader that has workers the fewest on this machine that keep its loop fed. "
        "This makes 'batch' the default for --seeding.",
    ),
    click.option(
        "--pools",
        metavar="POOLS",
        multiple=True,
        help="Run the program's workers on these pools: addresses, or folders in which pools "
        "announce themselves, separated by commas.  [default: $ZMQLOADER_POOLS]",
    ),
    key_file_option,
    click.option(
        "--encrypt", is_flag=True, help="Refuse pools that were started without --encrypt."
    ),
    click.argument(
        "program", nargs=-1, required=True, metavar="(SCRIPT | -m MODULE | COMMAND) ..."
    ),
]


def program_command(function: Callable[..., None]) -> click.Command:
    """Make a command that takes a program and its options, as arguments for `prepare_program`."""
    for parameter in reversed(_PARAMETERS):
        function = parameter(function)
    settings = {"allow_interspersed_args": False}
    return click.command(cls=_RunCommand, context_settings=settings)(function)


def prepare_program(
    seeding: str,
    workers: str | None,
    pools: tuple[str, ...],
    key_file: str | None,
    encrypt: bool,
    program: tuple[str, ...],
) -> tuple[list[str], dict[str, str]]:
    """Return the command line and the environment that start the program."""
    if workers and seeding == "worker":
        source = click.get_current_context().get_parameter_source("seeding")
        if source is not ParameterSource.DEFAULT:
            raise click.UsageError(
                "with --seeding worker, the batches depend on the number of workers, so --workers "
                "auto cannot change it. Use --seeding batch or --seeding sample."
            )
        seeding = "batch"
    try:
        specs = read_pools(",".join(pools) if pools else None)
    except ValueError as error:
        raise click.BadParameter(
            str(error), param_hint="--pools" if pools else "$ZMQLOADER_POOLS"
        ) from None
    key_for(specs, key_file)  # A missing key is reported now, and not at the first epoch.
    first, *arguments = program
    if first == "-m" and not arguments:
        raise click.UsageError("-m needs a module's name")
    search_path = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    if first == "-m" or (first.endswith(".py") and os.path.exists(first)):
        command = [sys.executable, *program]
    elif executable := shutil.which(first, path=search_path):
        command = [executable, *arguments]
    elif os.path.isfile(first):
        command = [sys.executable, *program]
    else:
        raise click.ClickException(f"{first} is neither a script nor a command")
    variables = child_environment(seeding, specs, key_file, encrypt)
    return command, {**os.environ, **variables, **({WORKERS_VARIABLE: workers} if workers else {})}


@program_command
def run(**arguments: Any) -> None:
    """Run an unmodified program, with every DataLoader using zmqloader.

    This also applies to the processes that the program starts, so COMMAND may be torchrun.
    """
    command, environment = prepare_program(**arguments)
    if sys.platform == "win32":  # On Windows, exec would not wait for the program to end.
        sys.exit(subprocess.call(command, env=environment))
    os.execve(command[0], command, environment)
