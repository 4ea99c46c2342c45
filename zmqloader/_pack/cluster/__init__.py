"""This package spreads a pack over a Ray cluster, for `zmqloader pack --ray`.

- `coordinator.py` runs in the command. It hands the slices to Ray, and merges them. Start there.
- `slice_task.py` runs on a node, and packs one slice.
- `workspace.py` is the place beside the output where the slices lie until they are merged.
"""
