"""This package lists, reads and checks the files that are to be packed.

- `access.py` opens a file, also inside one of the `archives.py`.
- `tree.py` lists a folder without its hidden files.
- `names.py` finds classes, splits and stems in the names of files and folders.
- `text.py` detects a text file's encoding.
- `images.py`, `media.py`, `arrays.py`, `coco_json.py` and `tar.py` each read one kind of file.
- `likeness.py` compares the pixels of images.
"""
