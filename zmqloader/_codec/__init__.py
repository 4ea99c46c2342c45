"""This package turns batches and errors into bytes, and carries classes between processes.

- encoder.py splits a batch into a description and large arrays. The trainer puts it together again
  in _trainer/engine/decoder.py.
- buffers.py has the reused memory that batches are written into and received into.
- failures.py carries an exception from a worker to the training loop.
- pickling.py pickles jobs, and objects whose classes cannot be imported.
"""
