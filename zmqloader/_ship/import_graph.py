"""This module reads from a module's source what it imports, without running it."""

import ast
import importlib.util
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef


class Imports(NamedTuple):
    """The names of the modules that one module imports.

    A list may also hold names that are not modules, because `from a import b` does not show whether
    `a.b` is a module or an attribute.
    """

    anywhere: list[str]
    in_functions: list[str]
    # The modules that it may change as it is imported, as with a decorator that fills a registry.
    acted_on: list[str]


def read_imports(text: bytes, package: str) -> Imports:
    """Return what this source imports, or nothing if it cannot be parsed.

    Relative imports are resolved against `package`.
    """
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return Imports([], [], [])
    bound: dict[str, list[str]] = {}
    in_functions: list[str] = []
    side_effects: list[ast.AST] = []
    for node, in_function in _statements(tree, in_function=False):
        for alias, modules in _bindings(node, package):
            (in_functions if in_function else bound.setdefault(alias, [])).extend(modules)
        if not in_function:
            side_effects += _side_effect_expressions(node)
    names = {n.id for part in side_effects for n in ast.walk(part) if isinstance(n, ast.Name)}
    acted_on = {
        m for alias in bound if alias in names or (alias == "*" and names) for m in bound[alias]
    }
    return Imports(
        [*in_functions, *(m for modules in bound.values() for m in modules)],
        in_functions,
        sorted(acted_on),
    )


def _statements(parent: ast.AST, in_function: bool) -> Iterator[tuple[ast.AST, bool]]:
    """Yield every statement below `parent`, with whether it is inside a function."""
    for node in ast.iter_child_nodes(parent):
        if not isinstance(node, ast.expr):
            yield node, in_function
            yield from _statements(node, in_function or isinstance(node, _FUNCTIONS))


def _bindings(node: ast.AST, package: str) -> Iterator[tuple[str, list[str]]]:
    """Yield each name that an import statement binds, with the modules that it may stand for."""
    if isinstance(node, ast.Import):
        for alias in node.names:
            yield alias.asname or alias.name.partition(".")[0], [alias.name]
    elif isinstance(node, ast.ImportFrom):
        with suppress(ImportError):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield alias.asname or alias.name, [base, f"{base}.{alias.name}"]


def _side_effect_expressions(node: ast.AST) -> list[ast.expr]:
    """Return the parts of a statement through which running it may change another module."""
    match node:
        case ast.ClassDef():
            return [*node.decorator_list, *node.bases, *(k.value for k in node.keywords)]
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            return node.decorator_list
        case ast.Expr(value):
            return [value]
        case ast.AugAssign(target):
            return [target]
        case ast.Assign(targets):
            return [target for target in targets if not isinstance(target, ast.Name)]
    return []
