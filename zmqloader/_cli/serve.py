"""zmqloader serve"""

import logging
from contextlib import closing, suppress

import click

from zmqloader._cli.options import workers_option
from zmqloader._pool.server import Server
from zmqloader._wire.addresses import parse_address
from zmqloader._wire.keys import load_key


def _parse_bind(_ctx: object, _option: object, text: str) -> str:
    try:
        return parse_address(text, to_bind=True)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


@click.command()
@click.option(
    "--bind",
    callback=_parse_bind,
    metavar="tcp://HOST:PORT",
    default="tcp://127.0.0.1:5555",
    show_default=True,
    help="Where to listen. Host 0.0.0.0 admits other machines; port 0 picks a free one.",
)
@workers_option
@click.option(
    "--key-file",
    type=click.Path(),
    help="The shared key.  [default: $ZMQLOADER_KEY_FILE, else your default key file]",
)
def serve(bind: str, workers: int, key_file: str | None) -> None:
    """Run a pool of workers for trainers to use."""
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("zmqloader").setLevel(logging.INFO)
    key = load_key(key_file)
    with suppress(KeyboardInterrupt, SystemExit), closing(Server(bind, workers, key)) as server:
        click.echo(f"Serving on {server.address} with {workers} workers and the key in {key.path}")
        server.run()
