"""The training process's side of the loader."""
