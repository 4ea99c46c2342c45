"""Writes stores, appends to them and merges them.

- `writer.py` takes samples one by one, and `merge.py` takes whole stores.
- `part_file.py` writes one LMDB file, and `summary.py` adds up what a manifest says.
- `staging.py` has the hidden folder for unfinished files, and `journal.py` the checkpoints in it.
- `joining.py` decides whether stores fit together, and maps their labels.
- `repeats.py` compares samples across formats, to notice an append that has been made before.
- `destination.py` replaces a store's root file, which is the one step that readers can see.
"""
