"""This package converts a dataset into a store, for `zmqloader pack` and `zmqloader.pack`.

- `detect.py` chooses the input's layout. Start there.
- `layout.py` says what a layout must provide, and `sources/` has one module for each layout.
- `folder.py` describes an input folder to the layouts, and `probing/` helps them to judge it.
- `accounting.py` reports the files that are not packed.
- `source.py` has the types that connect the command, the layouts and the driver.
- `job.py` holds an opened input with its options. `local.py` packs it here, and `cluster/` on Ray.
- `driver.py` loads a range of samples and writes them, and `tally.py` counts what it has read.
- `identity.py` tells whether two packs have the same input.
- `appending.py` fits an input to the store to which it is appended.
- `recode.py` tiles, shrinks and re-encodes images.
- `from_python.py` packs samples that come from Python code, with the help of `objects/`.
- `files/` reads the input files, and `tables/` reads CSV, TSV, JSON Lines, parquet and Arrow.
"""
