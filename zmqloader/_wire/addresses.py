"""This module parses pool addresses as users write them, and looks up their host names."""

import re
import socket

_ADDRESS = re.compile(
    r"(?:tcp://)?(?P<host>\[[0-9a-fA-F:.]+\]|\w[\w.-]*|\*):(?P<port>\d+)", re.ASCII
)


def parse_address(text: str, *, to_bind: bool = False) -> str:
    """Return `text` in the form tcp://HOST:PORT, or raise ValueError.

    The host `*` and the port 0 are allowed only with `to_bind`, because nothing can connect to
    them.
    """
    match = _ADDRESS.fullmatch(text.strip()) if isinstance(text, str) else None
    if match and int(match["port"]) < 2**16:
        host, port = match["host"], int(match["port"])
        if to_bind or (host != "*" and port != 0):
            return f"tcp://{host}:{port}"
    raise ValueError(f"{text!r} is not a pool address: write tcp://HOST:PORT")


def host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.removeprefix("tcp://").rpartition(":")
    return host.strip("[]"), int(port)


def is_ipv6(address: str) -> bool:
    return "[" in address


def resolve_for_bind(address: str) -> str:
    """Replace the host name by its IP address, because ZeroMQ cannot bind to a host name.

    A name that is not found is left as it is. It may name a network interface, which ZeroMQ
    accepts.
    """
    host, port = host_and_port(address)
    try:
        return f"tcp://{socket.gethostbyname(host)}:{port}"
    except (OSError, UnicodeError):
        return address


def join_address(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def is_numeric(address: str) -> bool:
    """Return True if the host is an IP address, and so needs no lookup."""
    return is_ipv6(address) or re.fullmatch(r"[\d.]+", host_and_port(address)[0]) is not None


def resolve(address: str) -> list[str]:
    """Return the address once for each of the host's IPv4 addresses, or else its IPv6 ones.

    The lookup can block, and it raises OSError if it fails.
    """
    host, port = host_and_port(address)
    try:
        found = socket.getaddrinfo(host, port, socket.AF_INET, socket.SOCK_STREAM)
    except socket.gaierror as error:
        if error.errno == socket.EAI_AGAIN:
            raise
        found = socket.getaddrinfo(host, port, socket.AF_INET6, socket.SOCK_STREAM)
    except UnicodeError as error:
        raise OSError(f"not a host name: {error}") from None
    return sorted({join_address(str(info[4][0]), port) for info in found})
