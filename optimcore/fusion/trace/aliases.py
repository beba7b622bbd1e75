"""Which arrays may share memory, and which calls write to it. A graph has only values."""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

_REDUCTIONS = """all any argmax argmin count_nonzero dot linalg.norm linalg.vector_norm max mean
median min prod std sum trace var vdot"""
_MAKE_COPIES = """array clip concat concatenate copy cumsum full_like nan_to_num ones_like outer
roll round sort stack tensordot where zeros_like"""
_GIVE_SCALARS = frozenset(_REDUCTIONS.split())
_ALLOCATE = _GIVE_SCALARS.union(_MAKE_COPIES.split())
_WRITERS = ("copyto", "put", "place", "fill_diagonal")


def gives_scalar(name: str) -> bool:
    """Whether a 0-d result of this NumPy function is a scalar, which cannot change in place."""
    return name in _GIVE_SCALARS or name == "clip" or isinstance(vars(np).get(name), np.ufunc)


@functools.cache
def allocates(name: str) -> bool:
    """Whether the result of this function is sure to share memory with none of its arguments."""
    return name in _ALLOCATE or gives_scalar(name)


def writes(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this call of a NumPy function may change one of its arguments."""
    given = {**dict(zip(_positional_names(name), args, strict=False)), **kwargs}
    return (
        name.startswith(_WRITERS)
        or given.get("out") is not None
        or bool(given.get("overwrite_input"))
        or (name != "astype" and given.get("copy") is not None and not given["copy"])
    )


@functools.cache
def _positional_names(name: str) -> list[str]:
    try:
        function: Callable[..., Any] = operator.attrgetter(name)(np)
        if isinstance(function, np.ufunc):
            return ["x"] * function.nin + ["out"]
        parameters = inspect.signature(function).parameters.values()
    except (AttributeError, TypeError, ValueError):
        return ["a", "b", "out"] if name in ("dot", "concat", "concatenate") else []
    return [x.name for x in parameters if x.kind < x.VAR_POSITIONAL]
