"""Array functions that fuse because they can be written with the primitives."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from optimcore.arrays.memory import HOST
from optimcore.arrays.namespace import is_array, is_number
from optimcore.fusion.trace import callers, exactness, operations
from optimcore.fusion.trace.dtypes import BOOL, FLOAT, FLOAT32, INT
from optimcore.fusion.trace.tracer import Tracer, apply, call_python, to_node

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


@_lowers("broadcast_to")
def _broadcast_to(x: Tracer, shape: Any) -> Any:
    shape = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
    if shape == x.shape:
        return _astype(x)
    if x.node.shape is None:
        return Tracer(x.graph, x.graph.node("fill", (x.node,), shape, x.dtype, x.place))
    return None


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
    return _astype(x) if shape == x.shape else None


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


def _whole(reduction: Callable[..., Any]) -> Callable[..., Any]:
    """Lower a reduction where it leaves a scalar. One along some axes goes to the library."""

    def lowered(x: Tracer, axis: Any = None, *, keepdims: bool = False, **options: Any) -> Any:
        axes = axis if isinstance(axis, tuple) else (axis,)
        if axis is not None and not all(type(a) is int and -x.ndim <= a < x.ndim for a in axes):
            return None
        covers_all = axis is None or sorted(a % x.ndim for a in axes) == [*range(x.ndim)]
        options = {k: v for k, v in options.items() if v is not None or k not in ("dtype", "out")}
        if not covers_all or options.keys() - {"dtype", "ord"}:
            return None
        # Kernels reduce in float64, which would round large integers, and truncate no terms.
        dtype = np.dtype(options.get("dtype", FLOAT))
        is_exact = x.dtype == BOOL or (
            x.dtype.kind != "i" and dtype.kind == "f" and dtype.itemsize >= x.dtype.itemsize
        )
        if not is_exact and callers.issued_by_user():
            return None
        result = reduction(x, **options)
        if result is None or is_number(result) or not keepdims:
            return result
        return _broadcast_to(result, (1,) * x.ndim)

    return lowered


def _reduced(name: str, x: Tracer) -> Any:
    return Tracer(x.graph, operations.reduce(x.graph, name, x.node))


def _sum(x: Tracer, dtype: Any = None) -> Any:
    if dtype is None:
        dtype = x.dtype if operations.is_float(x.node) else INT
    total = _reduced("sum", x)
    return _astype(_converted(total, dtype)) if operations.in_kernels(np.dtype(dtype)) else None


def _mean(x: Tracer, dtype: Any = None) -> Any:
    if dtype is None:
        dtype = x.dtype if operations.is_float(x.node) else FLOAT
    return _astype(apply("divide", _astype(_reduced("sum", x)), x.size), dtype)


def _along_an_axis(name: str, whole: Callable[..., Any]) -> Callable[..., Any]:
    """Lower a sum or a mean of products so that the library is not handed all the products."""

    def lowered(x: Tracer, axis: Any = None, *, keepdims: bool = False, **options: Any) -> Any:
        result = whole(x, axis, keepdims=keepdims, **options)
        is_plain = type(axis) is int and -x.ndim <= axis < x.ndim and not options and x.size
        if (
            result is not None
            or not is_plain
            or x.place is not HOST
            or x.dtype not in (FLOAT32, FLOAT)
        ):
            return result
        if x.node.op not in ("add", "multiply"):
            return None
        # The array comes first.
        a, b = (Tracer(x.graph, arg) for arg in sorted(x.node.args, key=lambda n: n.shape is None))
        if b.node.shape is None:
            inner = apply(name, a, axis=axis, keepdims=keepdims)
            if x.node.op == "multiply":
                return inner * b
            return inner + (b if name == "mean" else b * x.shape[axis])
        if x.node.op == "add":
            return None
        total = call_python(_sum_of_products, a, b, axis % x.ndim, keepdims)
        return total / x.shape[axis] if name == "mean" else total

    return lowered


def _sum_of_products(a: Any, b: Any, axis: int, keepdims: bool) -> Any:
    axes = list(range(a.ndim))
    total = np.einsum(a, axes, b, axes, axes[:axis] + axes[axis + 1 :])
    return np.expand_dims(total, axis) if keepdims else total


def _extreme(name: str) -> Callable[[Tracer], Any]:
    return lambda x: _astype(_converted(_reduced(name, x), x.dtype)) if x.size else None


def _any(x: Tracer) -> Any:
    truth = _converted(x, BOOL)
    return truth if x.node.shape is None else _reduced("max" if x.size else "sum", truth) > 0


def _vdot(x: Tracer, y: Any) -> Any:
    is_plain = is_array(y) and y.shape == x.shape and operations.in_kernels(y.dtype)
    return _sum(x * y) if is_plain and not x.is_number and operations.is_float(x.node) else None


def _vector_norm(x: Any, ord: Any = 2) -> Any:
    if not operations.is_float(x.node):
        return None
    if ord == 2:
        return _astype(apply("sqrt", _reduced("sum", x * x)), x.dtype)
    return _sum(abs(x)) if ord == 1 else _extreme("max")(abs(x)) if ord == math.inf else None


LOWERINGS.update(
    {
        "sum": _along_an_axis("sum", _whole(_sum)),
        "mean": _along_an_axis("mean", _whole(_mean)),
        "max": _whole(_extreme("max")),
        "min": _whole(_extreme("min")),
        "any": _whole(_any),
        "all": _whole(lambda x: apply("logical_not", _any(apply("logical_not", x)))),
        "count_nonzero": _whole(lambda x: _sum(_converted(x, BOOL))),
        "linalg.vector_norm": _whole(_vector_norm),
        "linalg.norm": lambda x, *rest, **options: None if rest or options else _vector_norm(x),
        "vdot": _vdot,
    }
)
