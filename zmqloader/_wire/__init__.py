"""What crosses a socket, as docs/wire-protocol.md specifies it."""
