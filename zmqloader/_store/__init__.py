"""Reads and writes stores, in the format that docs/store-format.md specifies.

- `store.py` has `open_store`, which is where reading starts. `reader.py` implements it.
- `pages.py` finds a record in the LMDB file, and `byte_sources.py` reads that file's bytes.
- `records.py` converts a sample to and from a record, and `values.py` does so for each field.
- `images.py` decodes image files with Pillow.
- `manifest.py` is the store's summary of itself, and `fields.py` summarizes each field for it.
- `writer.py` writes a new store.
- `catalog.py` lists the stores that a pool was given with --store.
"""
