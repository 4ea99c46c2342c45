"""This package is the pool: the server behind `zmqloader serve`, whose workers serve trainers.

- server.py opens the port, runs the main loop, drains the pool and builds its status.
- handshake.py deals with a peer until it has proved that it holds the key.
- trainers.py deals with it from then on: it relays tasks and batches.
- jobs.py keeps the trainers' jobs, and upload.py fetches their parts.
- job_processes.py is the code of the processes that hold and load jobs, and forked_jobs.py talks
  to them. spawned_jobs.py takes the place of both where there is no fork. job_runner.py has
  the interface that the two kinds share.
- counters.py counts what the pool has made, and metrics.py serves the counts to Prometheus.
- ray_actors.py holds the actors behind `zmqloader.ray`, and child_pool.py starts a pool for one.

The worker processes themselves are in `_workers`, and the trainer's side is in `_client`.
"""
