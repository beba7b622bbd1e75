"""Look into the objects that rules are made of, and copy them with other contents."""

import collections
import copy
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from optimcore.arrays.memory import to_numpy
from optimcore.fusion.sandbox import library
from optimcore.fusion.sandbox.guards import MISSING

DICTS = (dict, collections.OrderedDict)


def cell_value(cell: types.CellType, _: Any = None) -> Any:
    """Return what a closure's variable holds, or `MISSING`."""
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def bytes_of(array: Any, _: Any = None) -> bytes:
    """Return an array's contents, to compare."""
    return np.ndarray.tobytes(to_numpy(array))


def attributes(value: Any) -> dict[str, Any]:
    """Return what an instance holds in its slots and its dict."""
    members = (item for base in type(value).__mro__ for item in vars(base).items())
    slots = [name for name, member in members if type(member) is types.MemberDescriptorType]
    held = {name: getattr(value, name, MISSING) for name in slots if name != "_record"}
    return held | getattr(value, "__dict__", {})


def parts(value: Any) -> list[tuple[str | None, Any]] | None:
    """Return what `value` holds, with any names, or `None` if that cannot be seen."""
    kind = type(value)
    named: Iterator[tuple[str | None, Any]]
    if kind is types.FunctionType:
        code, defaults = value.__code__, value.__defaults__ or ()
        named = zip(code.co_varnames[: code.co_argcount][::-1], defaults[::-1], strict=False)
        cells = zip(code.co_freevars, value.__closure__ or (), strict=True)
        return [*cells, *named, *(value.__kwdefaults__ or {}).items(), *vars(value).items()]
    if kind is types.CellType:
        items = [cell_value(value)]
    elif kind is types.MethodType:
        items = [value.__func__, value.__self__]
    elif issubclass(kind, functools.partial):
        items = [value.func, *value.args, *value.keywords.values()]
    elif issubclass(kind, dict):
        items = [*value, *value.values()]
    elif issubclass(kind, tuple | list | set | collections.deque):
        items = list(value)
    else:
        return list(attributes(value).items()) if library.is_ours(kind) else None
    return [(None, item) for item in items]


def function_like(function: Any, namespace: dict[str, Any], cells: Any, convert: Any) -> Any:
    """Return a function with the same code, other variables, and converted defaults."""
    defaults = tuple(map(convert, function.__defaults__ or ()))
    clone = types.FunctionType(function.__code__, namespace, None, defaults, tuple(cells))
    clone.__kwdefaults__ = {k: convert(x) for k, x in (function.__kwdefaults__ or {}).items()}
    clone.__annotations__ = function.__annotations__
    vars(clone).update(vars(function))
    return clone


def converted(value: Any, convert: Callable[[Any], Any], copies: dict[int, Any]) -> Any:
    """Return `value` with `convert` applied to its parts: itself, if that changes none of them.

    `copies` has the cells and objects that are being copied, by `id`, since they may form cycles.
    """
    kind, changed = type(value), False

    def part(old: Any) -> Any:
        nonlocal changed
        new = old if old is MISSING else convert(old)
        changed = changed or new is not old
        return new

    new: Any
    if id(value) in copies:
        return copies[id(value)]
    if kind is types.CellType:
        new = copies[id(value)] = types.CellType()
        new.cell_contents = part(cell_value(value))
    elif kind is types.FunctionType:
        new = function_like(value, value.__globals__, map(part, value.__closure__ or ()), part)
    elif kind is types.MethodType:
        new = kind(part(value.__func__), part(value.__self__))
    elif issubclass(kind, functools.partial):
        keywords = {name: part(item) for name, item in value.keywords.items()}
        new = functools.partial(part(value.func), *map(part, value.args), **keywords)
    elif kind in DICTS:
        new = kind({part(key): part(item) for key, item in value.items()})
    elif kind in (list, set):
        new = kind(map(part, value))
    elif issubclass(kind, tuple):
        new = tuple.__new__(kind, map(part, value))
    else:
        new = copies[id(value)] = copy.copy(value)
        for name, item in attributes(value).items():
            object.__setattr__(new, name, part(item))
    if not changed:
        copies.pop(id(value), None)
    return new if changed else value


def is_convertible(value: Any) -> bool:
    """Whether `converted` takes `value`."""
    kind = type(value)
    plain = (types.CellType, types.FunctionType, types.MethodType, functools.partial)
    if kind in (*plain, *DICTS, list, set, tuple) or library.is_ours(kind):
        return True
    return issubclass(kind, tuple) and library.is_record(kind) and not library.own_members(kind)


def write_back(real: Any, replica: Any, convert: Callable[[Any], Any]) -> None:
    """Give a cell, a container or an array what its replica now holds."""
    if isinstance(real, types.CellType):
        real.cell_contents = convert(cell_value(replica))
    elif isinstance(real, dict | set):
        real.clear()
        real.update(converted(replica, convert, {}))
    else:
        real[:] = converted(replica, convert, {}) if isinstance(real, list) else replica
