"""Reads the parts of a store. A part is one LMDB file of samples.

- `part.py` says what a part can do, and `opening.py` opens a store's root file and its parts.
- `format2.py` reads a part of today's format. `chunks.py` defines its LMDB values, and
  `record_layout.py` the records within them. `paged_cells.py` lets a large record be read in part.
- `columns.py` repeats small fields and lengths, so that they can be read without the records.
- `format1.py` reads a part that has one LMDB value for each sample.
- `batches.py` reads many samples into arrays at once.
- `pages.py` finds a value in an LMDB file.
"""
