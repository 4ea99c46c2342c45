"""This package sends a job, and the user's own modules, to workers in other interpreters.

- pickled_job.py turns a job into the bytes that a pool or a spawned worker gets.
- user_code.py decides which modules are the user's own, and gathers their source.
- import_graph.py reads from a module's source which other modules it needs.
- importer.py runs in a pool's worker, and imports the modules that came with a job.
"""
