"""This package reads tables, which are CSV, TSV or JSON Lines files.

- `plan.py` decides which field each column becomes, and turns a row into a sample.
- `reader.py` yields the rows, with `dialects.py` to split lines and `headers.py` to name columns.
- `columns.py` chooses the type of a column of text.
- `file_columns.py` finds the columns that name files.
- `arrow_files.py` reads parquet and Arrow files, and `arrow_plan.py` decides on their columns.
"""
