"""This package lists, reads and checks the files that are to be packed.

- `tree.py` lists a folder without its hidden files, and reads a file.
- `names.py` finds classes, splits and stems in the names of files and folders.
- `text.py` detects a text file's encoding.
- `images.py`, `arrays.py` and `tar.py` each read one kind of file.
"""
