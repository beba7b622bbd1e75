"""Branches and calls to Python that hold eagerly, under tracing and under `jax.jit`."""

import contextvars
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from optimcore.arrays import pytrees
from optimcore.arrays.cuda import readable
from optimcore.arrays.namespace import PYTHON_NUMBERS, Scalar, Symbolic, array_namespace, library_of

T = TypeVar("T")
_Function = TypeVar("_Function", bound=Callable[..., Any])

call_watcher = contextvars.ContextVar[Callable[..., Any] | None]("call_watcher", default=None)
"""If set, `call` runs `watcher(function, *args)`. MPI ranks compare their results that way."""


def cond(pred: Scalar, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """Return `if_true()` where the scalar `pred` holds, and otherwise `if_false()`.

    The two must return trees of one structure, with the same shapes and dtypes. When `pred` differs
    from one parameter to the next in a fused step, both are traced and their results selected, but
    the library calls of the other side are skipped. When JAX traces it, both run.
    """
    if isinstance(pred, Symbolic):
        return pred.trace_cond(if_true, if_false)  # type: ignore[no-any-return]
    try:
        holds = bool(readable(pred))
    except TypeError:  # JAX's tracers have no value yet.
        return select(pred, if_true(), if_false())
    return if_true() if holds else if_false()


class CheckFailed(Exception):
    """The condition of a `check` was false."""


def check(holds: Scalar) -> None:
    """Raise `CheckFailed` unless `holds`. Unlike a branch, its failure needs no second trace."""
    if isinstance(holds, Symbolic):
        holds.trace_check()
    elif not readable(holds):
        raise CheckFailed


def select(pred: Scalar, if_true: T, if_false: T) -> T:
    """Choose between two trees, leaf by leaf, without branching."""
    xp = array_namespace(pred)
    return pytrees.map(lambda a, b: a if a is b else xp.where(pred, a, b), if_true, if_false)  # type: ignore[no-any-return]


def call(function: Callable[..., Any], *args: Any) -> Any:
    """Return `function(*args)`; in a fused step, call it again at each step, between the kernels.

    This is how a rule uses a schedule, or any other Python that cannot be traced. `function` must
    be pure, and return a number, or an array whose shape and dtype stay the same. An integer,
    or a NumPy scalar made from numbers alone, comes back as a float, which promotes no array.
    """
    for arg in args:
        if isinstance(arg, Symbolic):
            return arg.trace_call(function, args)
    watcher = call_watcher.get()
    result = watcher(function, *args) if watcher else function(*args)
    is_numpy_scalar = library_of(result) is np and result.ndim == 0
    if is_numpy_scalar and all(type(arg) in PYTHON_NUMBERS for arg in args):
        result = result.item()
    # A schedule may give 0 at one step and 0.5 at the next, and a plan holds one type.
    return float(result) if type(result) is int else result


def takes_stacks(function: _Function) -> _Function:
    """Say that a function of ours, given to `call`, treats its arrays' leading axes as a stack.

    A fused step then makes one call of those that differ only in their arrays.
    """
    function.takes_stacks = True  # type: ignore[attr-defined]
    return function
