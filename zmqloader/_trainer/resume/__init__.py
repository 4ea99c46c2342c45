"""Saves how far the loop has got, resumes from a saved state, and makes a past batch again.

A batch depends only on its seed and its indices, so resuming means finding those again. Each
`iter(loader)` begins an `EpochRun`, which notes what the sampler's order depends on and which
batches the loop has taken. `state_dict()` copies those notes into a `State`. `load_state_dict()`
checks the state and leaves it in the loader's `History`. The next `iter(loader)` then brings the
sampler back to the saved position, without reading any sample. An IterableDataset has no indices,
so each worker's copy of it saves and restores its own position: see `_fetch/stream/reader.py`.

- history.py is the place to start: it has `History.save` and `History.load`.
- opening.py chooses an epoch's seed and its first batch at each `iter()`.
- state.py defines what a state holds, and builds one from the current epoch.
- state_checks.py refuses a state that is damaged, or that does not fit the loader.
- data_identity.py describes a dataset's parts, so that a state is refused on other data.
- trainer_copy.py saves and restores the trainer's own copy of an IterableDataset.
- epoch_run.py tracks which of an epoch's batches the loop has taken.
- index_stream.py runs the sampler, and brings it back to a saved position.
- sampler_state.py saves and restores a sampler's generators, epoch counters and own state.
- replay.py implements `ZmqLoader.replay`.
- lightning.py finds out what Lightning's fit loop does not tell a loader.
"""
