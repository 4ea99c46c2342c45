"""This package turns indices into a batch. It runs in a worker, or in a trainer that has none.

- job.py defines the job, and names its samples for error messages.
- fetcher.py loads a batch's samples and collates them. It also has `on_error="replace"`.
- whole_batch.py makes a store's batch at once, if no sample has to be handled by itself.
- stores.py finds the stores behind a dataset's indices, and has them prefetch.
- collate.py is the default collation.
- mismatches.py names the field and the samples that made a collation fail.
- finite.py has `check_finite`.
- stream/ reads an IterableDataset, and saves and restores its position.
- seeding.py makes a batch's seeds. Its docstring tells where every seed comes from.
- indices.py turns an index into the key that its sample's seed is computed from.
- generators.py seeds, saves and restores a generator of any kind.
- owned/ finds and seeds the generators that a job draws from, other than the global ones.
- object_graph.py is the search through a dataset's attributes that starts finding those generators.
- progress.py records the step that is being done, for errors and for reports of slow batches.
"""
