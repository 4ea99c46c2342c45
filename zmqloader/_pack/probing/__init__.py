"""This package has what several layouts need in order to judge and read a folder.

- `doubts.py` gives the readings of a folder that could be misread.
- `pairing.py` finds the files that belong together, and reads them as one sample.
- `siblings.py` compares a split's classes with those of the training split.
"""
