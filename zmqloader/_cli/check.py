"""Defines `zmqloader check`, which tests a program's loaders and then stops the program."""

import os
import sys
from typing import Any

import click

from zmqloader import ZmqLoaderError
from zmqloader._check.report import INCOMPLETE, write_report
from zmqloader._cli.run import prepare_program, program_command


@program_command
def check(**arguments: Any) -> None:
    """Test a program's loaders, and stop the program before it trains.

    This takes the arguments of `run`. It makes each loader's first batches in several ways, and
    reports repeated draws, samples that come twice or depend on the workers, NaNs and more.

    The exit status is 1 after a finding, and 3 if the check is incomplete.
    """
    try:
        if not hasattr(os, "fork"):
            raise click.ClickException("check needs fork(), which this system lacks")
        from zmqloader._check.supervisor import run_checked

        text, status = write_report(*run_checked(*prepare_program(**arguments)))
    except click.UsageError:
        raise
    except (click.ClickException, ZmqLoaderError, OSError) as error:  # Status 1 means a finding.
        click.echo(f"Error: {error}", err=True)
        sys.exit(INCOMPLETE)
    click.echo(text)
    sys.exit(status)
