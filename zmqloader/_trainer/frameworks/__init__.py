"""Serves the loaders of libraries that would otherwise go round zmqloader.

install.py imports a module from here, and calls its `patch`, once that library has been imported.

- torchdata.py serves `StatefulDataLoader`.
- accelerate.py gives a prepared loader ZmqLoader's methods, and saves it with `save_state`.
- prepared.py tracks how far the loop over a prepared loader has got.
"""
