"""Array functions that fuse because they can be written with the primitives."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from optimcore.arrays.namespace import is_array
from optimcore.fusion.trace import axes, callers, exactness, operations
from optimcore.fusion.trace.dtypes import BOOL, FLOAT, INT
from optimcore.fusion.trace.graph import Node
from optimcore.fusion.trace.tracer import Tracer, apply, to_node

LOWERINGS: dict[str, Callable[..., Any]] = {}
"""By the function's name. Each returns `None` for a use that it leaves to the library."""


def _lowers(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        LOWERINGS.update(dict.fromkeys(names, function))
        return function

    return register


def _converted(x: Tracer, dtype: Any) -> Tracer:
    """Convert `x`, and let a Python number stay one."""
    return Tracer(x.graph, operations.cast(x.graph, x.node, np.dtype(dtype), x.node.place))


def _all_of(dtype: Any, *values: Any) -> bool:
    return all(to_node(values[0].graph, value).dtype == dtype for value in values)


@_lowers("astype", "array")
def _astype(x: Tracer, dtype: Any = None, *, copy: Any = None, device: Any = None) -> Any:
    dtype = x.dtype if dtype is None else np.dtype(dtype)
    if not operations.in_kernels(dtype) or not _is_beside(x, device):
        return None
    narrows = dtype.kind == "i" and not np.can_cast(x.dtype, dtype) and callers.issued_by_user()
    if narrows and x.is_number:
        return None  # One that does not fit raises.
    node = operations.cast(x.graph, x.node, dtype, x.place)
    if narrows:
        exactness.fits_register(x.graph, node)
    return Tracer(x.graph, node)


def _is_beside(x: Tracer, device: Any) -> bool:
    return device is None or x.node.shape is None or device == x.device


@_lowers("asarray")
def _asarray(x: Tracer, dtype: Any = None, *, copy: Any = None, device: Any = None) -> Any:
    result = _astype(x, dtype, device=device)
    return x if result is not None and result.node is x.node and x.shape and not copy else result


@_lowers("real", "conj", "copy")
def _same(x: Tracer) -> Any:
    return Tracer(x.graph, x.node)


def _traced(like: Tracer, node: Node | None) -> Any:
    return node and Tracer(like.graph, node)


def _form(x: Tracer) -> Any:
    """Return an array of the shape of `x` with no memory, on which NumPy checks the arguments."""
    return np.broadcast_to(False, x.shape)


def _as_shape(shape: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, shape if isinstance(shape, tuple | list) else (shape,)))


@_lowers("broadcast_to")
def _broadcast_to(x: Tracer, shape: Any) -> Any:
    if (shape := _as_shape(shape)) == x.shape:
        return _astype(x)
    np.broadcast_to(_form(x), shape)
    return _traced(x, axes.broadcast(x.graph, _astype(x).node, shape))


@_lowers("full_like")
def _full_like(x: Tracer, fill_value: Any, dtype: Any = None, *, device: Any = None) -> Any:
    dtype = x.dtype if dtype is None else np.dtype(dtype)
    value = to_node(x.graph, fill_value)
    if value.shape is not None or not operations.in_kernels(dtype) or not _is_beside(x, device):
        return None
    if dtype.kind == "i" and not np.can_cast(value.dtype, dtype) and value.op != "constant":
        return None
    if dtype.kind == "i" and value.op == "constant":
        np.full((), fill_value, dtype)  # It raises if the number does not fit.
    value = x.graph.node("astype", (value,), None, dtype, x.place)
    return _broadcast_to(Tracer(x.graph, value), x.shape)


@_lowers("reshape")
def _reshape(x: Tracer, shape: Any) -> Any:
    shape = np.reshape(_form(x), _as_shape(shape)).shape
    return _traced(x, axes.reshape(x.graph, _astype(x).node, shape))


LOWERINGS.update(
    expand_dims=lambda x, axis: _reshape(x, np.expand_dims(_form(x), axis).shape),
    squeeze=lambda x, axis=None: _reshape(x, np.squeeze(_form(x), axis).shape),
)


@_lowers("pow")
def _pow(x: Any, exponent: Any) -> Any:
    is_traced_scalar = type(exponent) is Tracer and exponent.node.shape is None
    if is_traced_scalar and not x.is_immutable and callers.issued_by_user():
        power = operations.primitive(x.graph, "pow", [x.node, to_node(x.graph, exponent)])
        if power is None:
            return None
        root = apply("sqrt", _astype(x, power.dtype))
        return apply("where", exponent == 0.5, root, Tracer(x.graph, power))
    if type(exponent) not in (int, float) or not operations.is_float(x.node):
        return None
    if exponent in (1, 2, 3, 4):
        return math.prod([x] * (int(exponent) - 1), start=_same(x))
    if exponent in (-1, -2):
        return (1 / x) ** -exponent
    # A power of -0 or of -inf has no sign. Only NumPy's arrays take a plain root for 0.5.
    if exponent == -0.5 or (exponent == 0.5 and x.is_immutable and callers.issued_by_user()):
        root = apply("sqrt", apply("where", x == -math.inf, math.inf, x + 0.0))
        return root if exponent > 0 else apply("divide", 1, root)
    return apply("sqrt", x) if exponent == 0.5 else None


def _quotient(x: Tracer, y: Any) -> Any:
    """Return the floor of `x / y`, which is exact for all integers that a register holds."""
    divisor = to_node(x.graph, y)
    if x.node.shape is not None or divisor.shape is not None or not _all_of(INT, x, y):
        return None
    if callers.issued_by_user():
        exactness.is_nonzero(x.graph, divisor)
    return apply("floor", apply("divide", x, y))


@_lowers("floor_divide")
def _floor_divide(x: Tracer, y: Any) -> Any:
    quotient = _quotient(x, y)
    return None if quotient is None else _converted(quotient, INT)


@_lowers("remainder")
def _remainder(x: Tracer, y: Any) -> Any:
    quotient = _quotient(x, y)
    if quotient is None:
        return None
    if callers.issued_by_user():  # With signs that differ, the product may pass 2**53.
        return x - _converted(quotient, INT) * y
    return _converted(x - quotient * y, INT)


@_lowers("sign")
def _sign(x: Any) -> Any:
    if x.dtype == BOOL:
        return None
    one: Any = _converted(x == x, x.dtype)
    return apply("where", x > 0, one, apply("where", x < 0, -one, abs(x)))


@_lowers("clip")
def _clip(x: Tracer, min: Any = None, max: Any = None) -> Any:
    if x.dtype.kind in "bi" and callers.issued_by_user() and not x.is_number:
        return None  # NumPy drops a bound that the dtype cannot hold.
    raised = _same(x) if min is None else apply("maximum", x, min)
    return raised if max is None else apply("minimum", raised, max)


def _agree(x: Tracer, y: Any) -> Any:
    return (x & y) | apply("logical_not", x | y)


LOWERINGS.update(
    positive=lambda x: None if x.dtype == BOOL else _same(x),
    square=lambda x: None if x.dtype == BOOL else x * x,
    reciprocal=lambda x: apply("divide", 1, x) if operations.is_float(x.node) else None,
    ceil=lambda x: -apply("floor", -x) if operations.is_float(x.node) else None,
    equal=lambda x, y: _agree(x, y) if x.dtype == BOOL and _all_of(BOOL, x, y) else None,
    not_equal=lambda x, y: apply("logical_not", x == y),
    isnan=lambda x: x != x,
    isinf=lambda x: abs(x) == math.inf,
    isfinite=lambda x: abs(x) < math.inf,
    bitwise_and=lambda x, y: apply("logical_and", x, y) if _all_of(BOOL, x, y) else None,
    bitwise_or=lambda x, y: apply("logical_or", x, y) if _all_of(BOOL, x, y) else None,
    bitwise_xor=lambda x, y: x != y if _all_of(BOOL, x, y) else None,
    bitwise_invert=lambda x: apply("logical_not", x) if x.dtype == BOOL else None,
    zeros_like=lambda x, dtype=None, device=None: _full_like(x, 0, dtype, device=device),
    ones_like=lambda x, dtype=None, device=None: _full_like(x, 1, dtype, device=device),
    shape=lambda x: x.shape,
    ndim=lambda x: x.ndim,
    size=lambda x, axis=None: x.size if axis is None else x.shape[axis],
    iscomplexobj=lambda x: False,
)


def _along(reduction: Callable[..., Any]) -> Callable[..., Any]:
    """Lower a reduction, which is given its axes and returns what `_reduced` does."""

    def lowered(x: Tracer, axis: Any = None, *, keepdims: bool = False, **options: Any) -> Any:
        given = range(x.ndim) if axis is None else axis if isinstance(axis, tuple) else (axis,)
        if not all(type(a) is int and -x.ndim <= a < x.ndim for a in given):
            return None
        over = tuple({a % x.ndim for a in given})
        options = {k: v for k, v in options.items() if v is not None or k not in ("dtype", "out")}
        if len(over) < len(given) or options.keys() - {"dtype", "ord"}:
            return None
        # Kernels reduce in float64, which would round large integers, and truncate no terms.
        dtype = np.dtype(options.get("dtype", FLOAT))
        is_exact = x.dtype == BOOL or (
            x.dtype.kind != "i" and dtype.kind == "f" and dtype.itemsize >= x.dtype.itemsize
        )
        if not axes.can_reduce(x.graph, x.shape, over):
            return None
        if not is_exact and callers.issued_by_user():
            return None
        result = reduction(x, over, **options)
        shape = tuple(
            1 if a in over else n for a, n in enumerate(x.shape) if keepdims or a not in over
        )
        return _reshape(result, shape) if result is not None and shape else result

    return lowered


def _reduced(name: str, x: Tracer, over: tuple[int, ...] | None = None) -> Any:
    over = tuple(range(x.ndim)) if over is None else over
    return Tracer(x.graph, axes.reduce(x.graph, name, x.node, over))


def _sum(x: Tracer, over: Any = None, dtype: Any = None) -> Any:
    if dtype is None:
        dtype = x.dtype if operations.is_float(x.node) else INT
    total = _reduced("sum", x, over)
    return _astype(_converted(total, dtype)) if operations.in_kernels(np.dtype(dtype)) else None


def _mean(x: Tracer, over: Any, dtype: Any = None) -> Any:
    if dtype is None:
        dtype = x.dtype if operations.is_float(x.node) else FLOAT
    count = math.prod(x.shape[axis] for axis in over)
    return _astype(apply("divide", _astype(_reduced("sum", x, over)), count), dtype)


def _extreme(name: str) -> Callable[[Tracer, Any], Any]:
    return lambda x, over: _astype(_converted(_reduced(name, x, over), x.dtype)) if x.size else None


def _any(x: Tracer, over: Any) -> Any:
    truth = _converted(x, BOOL)
    return truth if x.node.shape is None else _reduced("max" if x.size else "sum", truth, over) > 0


def _vdot(x: Tracer, y: Any) -> Any:
    is_plain = is_array(y) and y.shape == x.shape and operations.in_kernels(y.dtype)
    return _sum(x * y) if is_plain and not x.is_number and operations.is_float(x.node) else None


def _vector_norm(x: Any, over: Any = None, ord: Any = 2) -> Any:
    if not operations.is_float(x.node):
        return None
    if ord == 2:
        return _astype(apply("sqrt", _reduced("sum", x * x, over)), x.dtype)
    if ord == 1:
        return _sum(abs(x), over)
    return _extreme("max")(abs(x), over) if ord == math.inf else None


def _norm(x: Tracer, ord: None = None, axis: Any = None, keepdims: bool = False) -> Any:
    is_plain = ord is None and (axis is None or type(axis) is int)
    return LOWERINGS["linalg.vector_norm"](x, axis, keepdims=keepdims) if is_plain else None


LOWERINGS.update(
    {
        "sum": _along(_sum),
        "mean": _along(_mean),
        "max": _along(_extreme("max")),
        "min": _along(_extreme("min")),
        "any": _along(_any),
        "all": _along(lambda x, over: apply("logical_not", _any(apply("logical_not", x), over))),
        "count_nonzero": _along(lambda x, over: _sum(_converted(x, BOOL), over)),
        "linalg.vector_norm": _along(_vector_norm),
        "linalg.norm": _norm,
        "vdot": _vdot,
    }
)
