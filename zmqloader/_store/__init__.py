"""Reads and writes stores, in the format that docs/store-format.md specifies.

- `store.py` has `open_store`, which is where reading starts. It reads the `parts/`.
- `writing/` makes stores, appends to them and merges them.
- `folders.py` and `byte_sources.py` give access to a store's files, and `remote/` does so for URLs.
- `records.py` encodes a sample. `payloads.py` and `values.py` do so for each of its fields.
- `images.py` decodes image files with Pillow, and `pixel_files.py` has those that need no decoding.
- `media.py` has the values that hold sound, video and instance masks.
- `manifest.py` is the store's summary of itself, and `fields.py` summarizes each field for it.
- `content_id.py` computes the hash that identifies a store's samples.
- `read_ahead.py` decides what to fetch before it is needed.
- `catalog.py` lists the stores that a pool was given with --store.
"""
