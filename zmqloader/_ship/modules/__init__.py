"""This package brings the source of the user's own modules to a pool.

- user_code.py decides which modules are the user's own, and gathers their source.
- import_graph.py reads which modules a module needs, and which names a function uses.
- importer.py runs in a pool, and imports the modules that came with a job.
- import_guard.py keeps those imports from deleting the run's files.
- deferred_torch.py spares a spawned worker the import of torch, if its job has no use for it.
"""
