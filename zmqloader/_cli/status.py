"""Defines `zmqloader status`, which asks pools what they are doing."""

import json
from datetime import timedelta
from typing import Any

import click
from humanfriendly import format_size
from tqdm import tqdm

from zmqloader._base.errors import PoolError
from zmqloader._cli.options import key_file_option
from zmqloader._client.discovery import key_for, parse_pools
from zmqloader._client.query import ask_pools

_ANSWER_SECONDS = 3


@click.command()
@click.argument("address")
@key_file_option
@click.option("--json", "as_json", is_flag=True, help="Print one line of JSON for each pool.")
def status(address: str, key_file: str | None, as_json: bool) -> None:
    """Show a pool's workers, trainers, throughput and restarts.

    ADDRESS is tcp://HOST:PORT, or a folder in which pools announce their addresses.
    """
    try:
        specs = parse_pools(address)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="ADDRESS") from None
    errors = []
    answers = ask_pools(specs, key_for(specs, key_file), "", _ANSWER_SECONDS)
    for name, answer in sorted(answers, key=lambda pair: pair[0]):
        if isinstance(answer, PoolError):
            errors.append(str(answer))
        else:
            click.echo(
                json.dumps({"address": name, **answer}) if as_json else _format_pool(name, answer)
            )
    if errors:
        raise click.ClickException("\n".join(errors))


def _format_pool(name: str, pool: dict[str, Any]) -> str:
    states = "".join(f", {state}" for state in ("encrypted", "draining") if pool[state])
    lines = [
        f"pool        {name} on {pool['host']}{states}",
        f"running     for {timedelta(seconds=pool['uptime_seconds'])}, "
        f"zmqloader {pool['version']}, Python {pool['python']}",
        f"workers     {pool['workers']}, {pool['busy_workers']} busy",
        f"datasets    {format_size(pool['job_bytes'])} of at most "
        f"{format_size(pool['job_bytes_limit'])}",
        f"restarts    {pool['restarts']}",
        f"throughput  {_format_throughput(pool)}",
        *(f"store       {store['path']} ({store['content_id'][:12]})" for store in pool["stores"]),
        # The key for the trainers is "clients", which users of --json rely on.
        f"trainers    {len(pool['clients'])}",
        *(
            f"  {c['name']}: {c['tasks']} open tasks, {_format_throughput(c)}"
            for c in pool["clients"]
        ),
    ]
    return "\n".join(lines)


def _format_throughput(counters: dict[str, Any]) -> str:
    return (
        f"{counters['batches_per_second']:,.1f} batches/s, "
        f"{tqdm.format_sizeof(counters['bytes_per_second'], 'B/s')}, {counters['batches']:,} in all"
    )
