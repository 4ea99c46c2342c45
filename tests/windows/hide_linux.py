"""Each Python under Wine imports this as it starts. Wine would let it read /proc and /sys."""

import errno
import sys

_HIDDEN = "/proc/", "/sys/", "/dev/"


class _Hidden(FileNotFoundError, PermissionError):
    """`stat` still finds a folder, and then `Path.glob` passes over only a PermissionError."""


def _refuse(event, arguments):
    if event in ("open", "os.listdir", "os.scandir"):
        path = str(arguments[0]).replace("\\", "/")
        if f"{path}/".startswith(_HIDDEN):
            raise _Hidden(errno.ENOENT, "No such file or directory", path)


sys.addaudithook(_refuse)
