"""This package has one module for each layout, which recognises that input and reads it.

Each module has a class that implements `layout.Layout`, and `detect.LAYOUTS` lists them. The
modules do not import each other. `table.py` is the layout that `--layout manifest` selects.
"""
