"""Holds the small utilities that any layer may use. They import nothing else from zmqloader.

- `clock.py` measures deadlines without counting the time for which the process was suspended.
- `cpus.py` counts the usable CPUs, taking a container's quota into account.
- `descriptors.py` notices a lack of file descriptors, and gives the remedy.
- `errors.py` has the public exceptions, and `warn`.
- `extras.py` imports an optional library, or says how to install it.
- `files.py` opens and deletes files so that readers do not hinder writers on Windows.
- `import_hooks.py` runs a callback when a library is imported.
- `printing.py` escapes control characters.
- `rate_limit.py` limits how fast the output of workers is passed on.
- `slice_file.py` makes a file of a function that reads bytes.
- `start_method.py` tells the user's choice of a start method from the default.
- `torch_private.py` wraps every use of a private name of torch.
"""
