"""This package defines what crosses a socket, as docs/wire-protocol.md specifies it.

- messages.py defines every message, its code and its bytes.
- signing.py signs each message, and checks the signature of each one that arrives.
- zmq_auth.py sets up ZeroMQ's own handshake: the connection password, or CURVE encryption.
- keys.py reads and creates key files.
- sockets.py opens ZeroMQ sockets, and holds the limits on the size of a frame.
- addresses.py parses and resolves the addresses of pools.
- announcements.py writes and reads the files through which pools are found in a shared folder.
"""
