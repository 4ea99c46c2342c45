"""This module reads what a module imports and which names a function uses. It runs neither."""

import ast
import dis
import functools
import importlib.util
import re
import types
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef
# Code that uses one of these may read an attribute or a global whose name it does not spell out.
_READS_ANY_ATTRIBUTE = {"eval", "exec", "attrgetter", "getmembers"}
_READS_ANY_GLOBAL = {"globals", "eval", "exec"}
# These instructions follow `getattr` in a call such as `getattr(a.b, "name", default)`.
_VALUE = r"LOAD_(?!ATTR|METHOD)\w+ (LOAD_ATTR )*"
_SPELLED_OUT = re.compile(rf"(?P<owner>{_VALUE})LOAD_CONST (?P<default>{_VALUE})?(PRE)?CALL")
_USES_A_VARIABLE = re.compile("(?:LOAD|STORE)_FAST")


class Imports(NamedTuple):
    """The names of the modules that one module imports.

    A list may also hold names that are not modules, because `from a import b` does not show whether
    `a.b` is a module or an attribute.
    """

    anywhere: list[str]
    in_functions: list[str]
    # The modules that it may change as it is imported, as with a decorator that fills a registry.
    acted_on: list[str]
    # Those that it imports outside functions and never uses, so probably for a side effect.
    unused: list[str]
    origins: dict[str, str]  # for each global that an import binds, the dotted name of its value
    assigned: list[str]  # the attributes that it assigns to, as they are written in the source
    strings: frozenset[str]  # the constants outside functions that could be names


def read_imports(text: bytes, package: str) -> Imports:
    """Return what this source imports, or nothing if it cannot be parsed.

    Relative imports are resolved against `package`.
    """
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return Imports([], [], [], [], {}, [], frozenset())
    bound: dict[str, list[str]] = {}
    in_functions: list[str] = []
    side_effects: list[ast.AST] = []
    origins: dict[str, str] = {}
    targets: list[str] = []
    on_import: list[ast.AST] = []
    for node, in_function in _statements(tree, in_function=False):
        for alias, origin, modules in _bindings(node, package):
            (in_functions if in_function else bound.setdefault(alias, [])).extend(modules)
            origins.setdefault(alias, origin)
        targets += _assigned_attributes(node)
        if not in_function:
            side_effects += _side_effect_expressions(node)
            on_import += [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
    names = {n.id for part in side_effects for n in ast.walk(part) if isinstance(n, ast.Name)}
    acted_on = {
        m for alias in bound if alias in names or (alias == "*" and names) for m in bound[alias]
    }
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    constants = (n.value for part in on_import for n in ast.walk(part) if type(n) is ast.Constant)
    return Imports(
        [*in_functions, *(m for modules in bound.values() for m in modules)],
        in_functions,
        sorted(acted_on),
        [module for alias in bound if alias not in used for module in _innermost(bound[alias])],
        origins,
        sorted({target for target in targets if not target.startswith("self.")}),
        frozenset(text for text in constants if isinstance(text, str) and text.isidentifier()),
    )


def _assigned_attributes(node: ast.AST) -> list[str]:
    """Return the attributes that a statement sets, as they are written in the source."""
    match node:
        case ast.Assign(targets):
            each = (one for target in targets for one in getattr(target, "elts", [target]))
            return [ast.unparse(one) for one in each if isinstance(one, ast.Attribute)]
        case ast.AugAssign(ast.Attribute() as target):
            return [ast.unparse(target)]
        case ast.Expr(ast.Call(ast.Name("setattr"), [owner, ast.Constant(str(name)), _])):
            return [f"{ast.unparse(owner)}.{name}"]
    return []


def _innermost(modules: list[str]) -> list[str]:
    return [name for name in modules if not any(m.startswith(f"{name}.") for m in modules)]


def _statements(parent: ast.AST, in_function: bool) -> Iterator[tuple[ast.AST, bool]]:
    """Yield every statement below `parent`, with whether it is inside a function."""
    for node in ast.iter_child_nodes(parent):
        if not isinstance(node, ast.expr):
            yield node, in_function
            yield from _statements(node, in_function or isinstance(node, _FUNCTIONS))


def _bindings(node: ast.AST, package: str) -> Iterator[tuple[str, str, list[str]]]:
    """Yield each name that an import statement binds, its origin, and the modules it may import."""
    if isinstance(node, ast.Import):
        for alias in node.names:
            origin = alias.name if alias.asname else alias.name.partition(".")[0]
            yield alias.asname or origin, origin, [alias.name]
    elif isinstance(node, ast.ImportFrom):
        with suppress(ImportError):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                origin = f"{base}.{alias.name}"
                yield alias.asname or alias.name, origin, [base, origin]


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


class ImportStatement(NamedTuple):
    """An import statement inside a function."""

    module: str  # with a leading dot for each level of a relative import
    names: tuple[str, ...]  # those after `from module import`


class CodeNames(NamedTuple):
    """The names in one function, including those in the functions that it defines."""

    paths: tuple[tuple[str, ...], ...]  # each global, with the attributes that follow it directly
    names: frozenset[str]  # every global and attribute
    strings: frozenset[str]  # the constants that could be names
    imports: tuple[ImportStatement, ...]
    reads_any_attribute: bool
    reads_any_global: bool


class Step(NamedTuple):
    """One instruction."""

    opname: str
    argval: Any


def steps_of(code: types.CodeType) -> Iterator[Step]:
    """Yield the instructions. From Python 3.13 one may use two variables, and that one is split."""
    for one in dis.get_instructions(code):
        if len(parts := _USES_A_VARIABLE.findall(one.opname)) > 1:
            yield from map(Step, parts, one.argval)
        elif one.opname != "EXTENDED_ARG":
            yield Step(one.opname, one.argval)


def _spell_out(steps: list[Step]) -> bool:
    """Make each constant name in a `getattr` an attribute. Return False if some name is computed.

    Those on `self` do not count, because an instance brings all of its attributes along.
    """
    all_known = True
    for position, (operation, name) in enumerate(steps):
        if operation == "LOAD_GLOBAL" and name in ("getattr", "hasattr", "vars"):
            following = steps[position + 1 : position + 13]
            match = _SPELLED_OUT.match(" ".join(step.opname for step in following))
            if match and following[match[0].count(" ")].argval == 2 + bool(match["default"]):
                constant = position + 1 + match["owner"].count(" ")
                steps[constant] = Step("LOAD_ATTR", str(steps[constant].argval))
            elif following[0].argval != "self" or following[1].opname == "LOAD_ATTR":
                all_known = False
        elif operation in ("LOAD_ATTR", "LOAD_METHOD") and name == "__dict__":
            all_known &= steps[position - 1].argval == "self"
    return all_known


@functools.lru_cache(maxsize=16384)
def read_names(code: types.CodeType) -> CodeNames:
    paths: list[tuple[str, ...]] = []
    imports: list[ImportStatement] = []
    steps = list(steps_of(code))
    computes_names = not _spell_out(steps)
    names = {*code.co_names, *(step.argval for step in steps if step.opname == "LOAD_ATTR")}
    in_path = False
    for position, step in enumerate(steps):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            paths.append((step.argval,))
            in_path = True
        elif in_path and step.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
            paths[-1] += (step.argval,)
            in_path = step.opname != "STORE_ATTR"
        else:
            in_path = False
            if step.opname == "IMPORT_NAME":
                level, taken = (earlier.argval for earlier in steps[position - 2 : position])
                imports.append(ImportStatement("." * level + step.argval, taken or ()))
    strings: set[str] = set()
    constants = list(code.co_consts)
    for constant in constants:
        if isinstance(constant, types.CodeType):
            inner = read_names(constant)
            paths += inner.paths
            imports += inner.imports
            names |= inner.names
            strings |= inner.strings
            computes_names |= inner.reads_any_attribute
        elif isinstance(constant, tuple | frozenset):
            constants += constant
        elif isinstance(constant, str) and all(map(str.isidentifier, constant.split("."))):
            strings.add(constant)
    return CodeNames(
        tuple(dict.fromkeys(paths)),
        frozenset(names),
        frozenset(strings),
        tuple(imports),
        computes_names or not names.isdisjoint(_READS_ANY_ATTRIBUTE),
        any(path[0] in _READS_ANY_GLOBAL for path in paths),
    )
