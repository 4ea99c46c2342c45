"""This package turns indices into a batch. It runs in a worker, or in a trainer that has none.

- job.py defines the job, and names its samples for error messages.
- fetcher.py loads a batch's samples and collates them. It also has `on_error="replace"`.
- collate.py is the default collation.
- finite.py has `check_finite`.
- streams.py reads an IterableDataset, and saves and restores its position.
- seeding.py makes a batch's seeds. Its docstring tells where every seed comes from.
- generators.py finds and seeds a dataset's own generators, and saves and restores any generator.
- object_graph.py is the search through a dataset's attributes that finds those generators.
- progress.py records the step that is being done, for errors and for reports of slow batches.
"""
