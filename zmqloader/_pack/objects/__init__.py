"""This package turns the samples that Python code provides into records, for `from_python.py`.

- `encoder.py` encodes one sample.
- `processes.py` reads and encodes a dataset's samples in worker processes.
"""
