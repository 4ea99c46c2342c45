"""This module lists the settings of libraries that can change a sample, and reads and sets them."""

import functools
import itertools
import pickle
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from zmqloader._base import torch_private
from zmqloader._base.errors import warn


class Switch(NamedTuple):
    """One setting of a library: an attribute, or a function to read it and another to set it.

    A function is either the name of one of the module's, or one of ours that is given the module.
    """

    module: str
    name: str | Callable[[Any], Any]
    setter: str | Callable[[Any, Any], None] = ""

    def read(self, module: Any) -> Any:
        if callable(self.name):
            return self.name(module)
        return getattr(module, self.name)() if self.setter else getattr(module, self.name)

    def write(self, pickled: bytes, module: Any) -> None:
        try:
            present = self.read(module)
        except _NO_SUCH_SETTING:
            return
        if present == (value := pickle.loads(pickled)):
            return
        if callable(self.setter):
            self.setter(module, value)
        elif not self.setter:
            setattr(module, str(self.name), value)
        elif isinstance(value, dict):  # another version of the library may have fewer options
            getattr(module, self.setter)(**{name: value[name] for name in value.keys() & present})
        else:
            getattr(module, self.setter)(value)


_NO_SUCH_SETTING = KeyError, AttributeError, RuntimeError, OSError
inference_mode = ExitStack()  # Closing it leaves the mode that a Switch has entered.


def _set_inference_mode(torch: Any, enabled: bool) -> None:
    inference_mode.close()
    if enabled:
        inference_mode.enter_context(torch.inference_mode())


def _autocast(torch: Any) -> tuple[bool, Any]:
    return torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")


def _set_autocast(torch: Any, state: tuple[bool, Any]) -> None:
    torch.set_autocast_enabled("cpu", state[0])
    torch.set_autocast_dtype("cpu", state[1])


def _umask(_os: Any) -> int:
    """Read the mask. `os.umask` would change it for a moment, under the other threads."""
    fields = Path("/proc/self/status").read_bytes().split()
    return int(dict(itertools.pairwise(fields))[b"Umask:"], 8)


def _pandas_options(pandas: Any) -> dict[str, Any]:
    """Return the options that have been changed. `get_option` would warn of deprecated ones."""
    config, changed = pandas._config.config, {}
    for name, option in config._registered_options.items():
        value = functools.reduce(dict.__getitem__, name.split("."), config._global_config)
        if value != option.defval:
            changed[name] = value
    return changed


def _set_pandas_options(pandas: Any, options: dict[str, Any]) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in _pandas_options(pandas).keys() - options.keys():
            pandas.reset_option(name)
        for name, value in options.items():
            with suppress(KeyError):  # this version has no such option
                pandas.set_option(name, value)


_SWITCHES = (
    # This one comes first, because it changes the grad mode.
    Switch("torch", "is_inference_mode_enabled", _set_inference_mode),
    Switch("torch", _autocast, _set_autocast),
    Switch("torch", "get_default_dtype", "set_default_dtype"),
    Switch("torch", "is_grad_enabled", "set_grad_enabled"),
    Switch("torch", "are_deterministic_algorithms_enabled", "use_deterministic_algorithms"),
    Switch("torch", "get_float32_matmul_precision", "set_float32_matmul_precision"),
    Switch("torchvision", "get_image_backend", "set_image_backend"),
    Switch("torchvision", "get_video_backend", "set_video_backend"),
    Switch(*torch_private.TV_RETURN_TYPE),
    Switch("numpy", "geterr", "seterr"),
    Switch("numpy", "get_printoptions", "set_printoptions"),
    Switch("pandas", _pandas_options, _set_pandas_options),
    Switch("PIL.Image", "MAX_IMAGE_PIXELS"),
    Switch("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES"),
    Switch("PIL.PngImagePlugin", "MAX_TEXT_CHUNK"),
    Switch("PIL.PngImagePlugin", "MAX_TEXT_MEMORY"),
    Switch("cv2", "useOptimized", "setUseOptimized"),
    Switch("csv", "field_size_limit", "field_size_limit"),
    Switch("decimal", "getcontext", "setcontext"),
    Switch("os", _umask, "umask"),
    Switch("socket", "getdefaulttimeout", "setdefaulttimeout"),
    Switch("sys", "getrecursionlimit", "setrecursionlimit"),
)


def read_switches() -> dict[Switch, bytes]:
    switches = {}
    for switch in _SWITCHES:
        with suppress(*_NO_SUCH_SETTING):
            value = switch.read(sys.modules[switch.module])
            try:
                is_simple = value is None or type(value) in (bool, int, str)
                switches[switch] = (pickle if is_simple else cloudpickle).dumps(value)
            except Exception as error:
                warn(
                    f"zmqloader: {switch.module}'s setting {value!r} cannot be sent to a pool's or "
                    f"spawned workers ({error}). They use the default."
                )
    return switches
