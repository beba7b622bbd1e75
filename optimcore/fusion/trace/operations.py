"""Lower array functions to the few operations that back ends implement, with NumPy's dtypes."""

import functools
from typing import Any

import numpy as np

from optimcore.arrays.memory import HOST, Place
from optimcore.arrays.namespace import dtype_name
from optimcore.fusion.trace.dtypes import BOOL, FLOAT, FLOAT32, INT, NUMBER_TYPES
from optimcore.fusion.trace.graph import Graph, Node

_ON_FLOATS = {
    "divide",
    "pow",
    "sqrt",
    "exp",
    "expm1",
    "log",
    "log1p",
    "sin",
    "cos",
    "tanh",
    "floor",
}
_ON_INTEGERS = {"add", "subtract", "multiply", "negative", "abs", "maximum", "minimum"}
_COMPARISONS = {"less", "less_equal", "equal"}
_LOGICAL = {"logical_and", "logical_or", "logical_not"}
SHIFTS = {"bitwise_left_shift", "bitwise_right_shift"}
BITWISE = {"bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_invert", *SHIFTS}
PRIMITIVES = _ON_FLOATS | _ON_INTEGERS | _COMPARISONS | _LOGICAL | BITWISE | {"where"}

_STORAGE_ONLY = ("float16", "bfloat16")
_FLOATS = ("float32", "float64", *_STORAGE_ONLY)
_INTEGERS = ("int32", "int64")
_BYTE = np.dtype("uint8")


@functools.cache
def in_kernels(dtype: np.dtype[Any]) -> bool:
    """Whether kernels can hold values of `dtype`. Others, such as complex, go to the library."""
    return dtype.isnative and dtype.name in (*_FLOATS, *_INTEGERS, "bool")


def is_storable(dtype: np.dtype[Any]) -> bool:
    """Whether kernels can store values of `dtype`. Bytes are only selected and converted."""
    return in_kernels(dtype) or dtype == _BYTE


def is_float(node: Node) -> bool:
    """Whether `node` has a real floating dtype that kernels hold."""
    return dtype_name(node.dtype) in _FLOATS


def cast(graph: Graph, node: Node, dtype: np.dtype[Any], place: Place | None) -> Node:
    """Convert `node`. A Python number given a `place` becomes a 0-d array."""
    if node.dtype == dtype and (node.place is None) == (place is None):
        return node
    if node.op == "fill" and node.shape and dtype.kind == "f":
        return fill(graph, scalar := cast(graph, node.args[0], dtype, place), node.shape, scalar)
    return graph.node("astype", (node,), node.shape, dtype, place)


def literal(user: Node, operand: Node) -> int | None:
    """Return a shift's constant count, or a constant mask, which belong in a kernel's code.

    A compiler can then make a rotation of them. Other constants are operands, so that tensors which
    differ only in those share a kernel.
    """
    if (user.op in SHIFTS or user.op == "bitwise_and") and operand is not user.args[0]:
        source = operand.args[0] if operand.op == "astype" else operand
        if source.op == "constant" and source.dtype == INT:
            return int(np.int64(source.detail).astype(operand.dtype))
    return None


def fill(graph: Graph, scalar: Node, shape: tuple[int, ...], like: Node) -> Node:
    """Return an array whose elements are all `scalar`, in the dtype and place of `like`."""
    return graph.node("fill", (scalar,), shape, like.dtype, like.place or HOST)


def reduce(graph: Graph, name: str, node: Node) -> Node:
    """Reduce a whole array to a float64 scalar."""
    wide = cast(graph, node, FLOAT, node.place)
    return wide if node.shape is None else graph.node(name, (wide,), None, FLOAT, node.place)


def as_operand(graph: Graph, array: Node) -> Node:
    """Move a 0-d array in memory to a register, where it can meet arrays of any shape."""
    if array.shape != () or not in_kernels(array.dtype):
        return array
    return cast(graph, reduce(graph, "max", array), array.dtype, array.place)


def as_array(graph: Graph, node: Node, place: Place | None = None) -> Node:
    """The inverse of `as_operand`: return a node that can be stored in memory at `place`."""
    if node.shape is not None:
        return node
    source = node
    while source.op in ("astype", "max") and source.shape in (None, ()):
        (source,) = source.args
    if source.shape == () and as_operand(graph, source) is node:
        return source
    return graph.node("fill", (node,), (), node.dtype, place or node.place or HOST)


@functools.cache
def _signature(name: str, *kinds: Any) -> tuple[np.dtype[Any], ...] | None:
    """Return the dtypes of the operands and the result, if kernels implement that combination."""
    if name == "where" and kinds in ((bool, _BYTE, _BYTE), (BOOL, _BYTE, _BYTE)):
        return BOOL, _BYTE, _BYTE, _BYTE
    if not all(isinstance(kind, type) or in_kernels(kind) for kind in kinds):
        return None
    if name in _LOGICAL:
        return (BOOL,) * (len(kinds) + 1)
    if name in BITWISE and all(np.dtype(kind) == BOOL for kind in kinds):
        return None
    if name == "where":
        common = np.result_type(*(kind() if isinstance(kind, type) else kind for kind in kinds[1:]))
        return (BOOL, common, common, common) if in_kernels(common) else None
    if all(isinstance(kind, type) for kind in kinds):
        kinds = tuple(FLOAT if kind is float else INT for kind in kinds)
    try:
        dtypes: tuple[np.dtype[Any], ...] = getattr(np, name).resolve_dtypes(
            (*(BOOL if kind is bool else kind for kind in kinds), None)
        )
    except TypeError:
        return None
    allowed = _FLOATS if name in _ON_FLOATS else (*_FLOATS, *_INTEGERS)
    return dtypes if dtypes[0].name in allowed and len(set(dtypes[:-1])) == 1 else None


def primitive(graph: Graph, name: str, args: list[Node]) -> Node | None:
    """Apply a primitive to scalars and arrays of one shape. Return `None` if kernels cannot."""
    shape, place, kinds = None, None, []
    for arg in args:
        if arg.shape is not None:
            if shape is not None and arg.place is not place and arg.place != place:
                graph.refuse(f"a {place} array is combined with a {arg.place} array")
            shape, place = arg.shape, arg.place
        elif shape is None and (place is None or place is HOST):
            place = arg.place or place
        kinds.append(NUMBER_TYPES[arg.dtype] if arg.place is None else arg.dtype)
    dtypes = _signature(name, *kinds)
    if dtypes is None:
        return None
    operands = list(args)
    for position, arg in enumerate(args):
        if arg.dtype is not dtypes[position]:
            operands[position] = cast(graph, arg, dtypes[position], arg.place or place)
    if dtypes[0].itemsize == 2:
        # As NumPy does it: each operation runs in float32 and is rounded.
        wide = primitive(graph, name, [cast(graph, arg, FLOAT32, arg.place) for arg in operands])
        return wide and cast(graph, wide, dtypes[-1], place)
    if (
        shape
        and dtypes[-1].kind == "f"
        and all(x.shape is None or x.op == "fill" for x in operands)
    ):
        # The result of a reduction with `keepdims` then stays a scalar, and needs no pass.
        scalars = tuple(x if x.shape is None else x.args[0] for x in operands)
        scalar = graph.node(name, scalars, None, dtypes[-1], place)
        return fill(graph, scalar, shape, scalar)
    return graph.node(name, tuple(operands), shape, dtypes[-1], place)
