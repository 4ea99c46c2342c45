"""This package converts a dataset into a store, for `zmqloader pack` and `zmqloader.pack`.

- `detect.py` chooses the input's layout. Start there.
- `layout.py` says what a layout must provide, and `sources/` has one module for each layout.
- `folder.py` describes an input folder to the layouts, and `refusals.py` has their shared errors.
- `source.py` has the types that connect the command, the layouts and the driver.
- `driver.py` loads a layout's samples and writes the store.
- `recode.py` tiles, shrinks and re-encodes images.
- `from_python.py` packs samples that come from Python code, and needs no layout.
- `files/` reads the input files, and `tables/` reads CSV, TSV and JSON Lines.
"""
