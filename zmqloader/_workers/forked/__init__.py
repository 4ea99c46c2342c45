"""This package deals with what a fork does to a job's files, connections and threads.

- inherited.py finds a job's handles, and makes them fit for forked workers.
- file_positions.py gives each worker its own positions in open files.
- shared_streams.py keeps workers from taking each other's data out of a pipe or socket.
- claims.py lets them tell each other how they use an inherited handle.
- deadlocks.py recognises a worker that waits for a thread which the fork did not copy.
"""
