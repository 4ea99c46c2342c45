"""Describes the Python interface and the commands as JSON, and compares two descriptions."""

import dataclasses
import importlib
import inspect

import click

from zmqloader._cli import main
from zmqloader._trainer.stats.result import SourceStats, Stats

MODULES = "zmqloader", "zmqloader.vision", "zmqloader.ray"
_PROTOCOLS = "__enter__", "__exit__", "__getitem__", "__iter__", "__len__"
_VARIADIC = "VAR_POSITIONAL", "VAR_KEYWORD"


def describe_python():
    """Return the parameters of each public function, and the kind of every other public name."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found |= _class(path, value) if inspect.isclass(value) else {path: parameters_of(value)}
    for kind in Stats, SourceStats:
        found |= {f"{kind.__name__}.{field.name}": "field" for field in dataclasses.fields(kind)}
    return found


def _is_ours(kind):
    return kind.__module__.partition(".")[0] == "zmqloader"


def _class(path, kind):
    found = {path: "class"}
    for base in kind.__mro__[1:]:
        if base.__name__ in ("DataLoader", "DistributedSampler", "RuntimeError", "ZmqLoaderError"):
            found[f"{path}({base.__name__})"] = "base"
    for name in {name for base in kind.__mro__ if _is_ours(base) for name in vars(base)}:
        member = inspect.getattr_static(kind, name)
        if name in _PROTOCOLS:
            found[f"{path}.{name}"] = "method"
        elif name in ("__init__", "__call__") or not name.startswith("_"):
            is_function = inspect.isfunction(member)
            found[f"{path}.{name}"] = parameters_of(member) if is_function else "attribute"
    return dict(sorted(found.items()))


def parameters_of(function):
    """Each is its name, its kind, and its default if it has one."""
    return [
        ["" if p.kind.name in _VARIADIC else p.name, p.kind.name]
        + [repr(p.default)] * (p.default is not p.empty)
        for p in inspect.signature(function).parameters.values()
        if p.name != "self" and not p.name.startswith("_")
    ]


def keeps_signature(old, new):
    """Whether the old parameters are all in their places, and every new one may be left out."""
    positional = [parameter for parameter in old if "POSITIONAL" in parameter[1]]
    added = [parameter for parameter in new if parameter not in old]
    return (
        new[: len(positional)] == positional
        and [parameter for parameter in new if parameter in old] == old
        and all(len(parameter) == 3 or parameter[1] in _VARIADIC for parameter in added)
    )


def describe_commands():
    """Return each command's options by flag, and its arguments by position."""
    root = click.Context(main, **main.context_settings)
    found = {"zmqloader": _command(root)}
    for name in main.list_commands(root):
        found[name] = _command(click.Context(main.get_command(root, name), root))
    return found


def _command(context):
    found = {}
    parameters = context.command.get_params(context)
    arguments = [parameter for parameter in parameters if isinstance(parameter, click.Argument)]
    for parameter in parameters:
        info = parameter.to_info_dict()
        default = bool(info["default"]) if info.get("is_flag") else info["default"]
        facts = {
            "type": info["type"]["param_type"],
            "default": "depends on the machine" if callable(default) else default,
            "flag": info.get("is_flag", False),
            "choices": list(info["type"].get("choices", ())),
            **{key: info["type"].get(key) for key in ("min", "max")},
            **{key: info[key] for key in ("required", "nargs", "multiple")},
        }
        if parameter in arguments:
            found[f"argument {arguments.index(parameter)}"] = facts
        else:
            found |= dict.fromkeys(sorted([*info["opts"], *info["secondary_opts"]]), facts)
    return found


def key_paths(value, prefix=""):
    """Return the path of every key in a JSON value."""
    if isinstance(value, list):
        return {path for item in value for path in key_paths(item, prefix)}
    if not isinstance(value, dict):
        return set()
    inner = {path for key, item in value.items() for path in key_paths(item, f"{prefix}{key}.")}
    return inner | {prefix + key for key in value}
