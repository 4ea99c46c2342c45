"""This package is the trainer's side of using pools: it finds them and talks to them.

- discovery.py turns `pools=` into addresses, and follows them as they change.
- connection.py connects to one pool, runs the handshake, and reconnects after a failure.
- job_connection.py adds what a loader needs on a connection: sending the job and its tasks.
- pool_set.py keeps a loader's connections, and decides which failures are errors or warnings.
- query.py asks pools for their status or a store's manifest, without a loader.
"""
