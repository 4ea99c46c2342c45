"""Defines `zmqloader serve`, which runs a pool."""

import logging
import signal
from contextlib import closing, suppress
from pathlib import Path

import click
import humanfriendly

from zmqloader._cli.options import key_file_option, workers_option
from zmqloader._pool.server import PoolSetup, Server
from zmqloader._wire.addresses import join_address, parse_address
from zmqloader._wire.keys import load_key


def _parse_bind(_ctx: object, _option: object, text: str) -> str:
    try:
        return parse_address(text, to_bind=True)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _parse_metrics(_ctx: object, _option: object, text: str | None) -> str | None:
    if text is None:
        return None
    text = f"127.0.0.1:{text}" if text.isdecimal() else text.removeprefix("http://")
    try:
        return parse_address(text, to_bind=True)
    except ValueError:
        raise click.BadParameter("write PORT or HOST:PORT, with a port up to 65535") from None


def _parse_host(_ctx: object, _option: object, text: str | None) -> str | None:
    try:
        if text is not None:
            parse_address(join_address(text.strip("[]"), 1))
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a host's name or address") from None
    return text and text.strip("[]")


def _parse_size(_ctx: object, _option: object, text: str | None) -> int | None:
    try:
        size: int | None = None if text is None else humanfriendly.parse_size(text)
    except humanfriendly.InvalidSize:
        size = 0
    if size == 0:
        raise click.BadParameter(f"{text!r} is not a size such as 500MB or 64GiB")
    return size


@click.command()
@click.option(
    "--bind",
    callback=_parse_bind,
    metavar="tcp://HOST:PORT",
    default="tcp://127.0.0.1:5555",
    show_default=True,
    help="The address to listen on. The host 0.0.0.0 lets other machines connect, and the port 0 "
    "picks a free port.",
)
@workers_option
@key_file_option
@click.option(
    "--store",
    "stores",
    type=click.Path(),
    multiple=True,
    help="The path of a store on this machine, or its URL. Trainers may have their copy at another "
    "path, or have none. May be repeated.",
)
@click.option("--encrypt", is_flag=True, help="Encrypt all traffic, with ZeroMQ CURVE.")
@click.option(
    "--announce",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="FOLDER",
    help="Write this pool's address to a shared folder, which trainers can pass as pools=.",
)
@click.option(
    "--advertise",
    callback=_parse_host,
    metavar="HOST",
    help="The host name or address that --announce writes.  "
    "[default: the host in --bind, or this machine's name if that is 0.0.0.0]",
)
@click.option(
    "--metrics",
    callback=_parse_metrics,
    metavar="[HOST:]PORT",
    help="Serve Prometheus metrics over HTTP. Without HOST, only this machine can read them.",
)
@click.option(
    "--job-memory",
    callback=_parse_size,
    metavar="SIZE",
    help="The most memory that the datasets of all jobs may take, such as 64GB. A job that does "
    "not fit is declined.  [default: half of the memory, within any limit of the container]",
)
def serve(
    bind: str,
    workers: int,
    key_file: str | None,
    stores: tuple[str, ...],
    encrypt: bool,
    announce: Path | None,
    advertise: str | None,
    metrics: str | None,
    job_memory: int | None,
) -> None:
    """Run a pool of workers for any trainer that has its key.

    On SIGTERM the pool drains: it accepts no new tasks, finishes those that it has, and exits.
    """
    if advertise and not announce:
        raise click.UsageError("--advertise needs --announce")
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("zmqloader").setLevel(logging.INFO)
    key = load_key(key_file)
    setup = PoolSetup(bind, workers, key, stores, encrypt, announce, advertise, metrics, job_memory)
    with suppress(KeyboardInterrupt, SystemExit), closing(Server(setup)) as server:
        signal.signal(signal.SIGTERM, lambda *_: server.drain())
        click.echo(f"Serving on {server.address} with {workers} workers and the key {key.origin}")
        if server.metrics is not None:
            click.echo(f"Metrics are at {server.metrics.url}")
        server.run()
