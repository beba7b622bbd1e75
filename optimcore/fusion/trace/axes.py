"""Broadcasts and reductions along axes, as far as a kernel's view of an array as lines allows.

A kernel sees an array as (outer, inner), where inner is its last axis longer than 1. Other axes are
reached in steps through smaller arrays. `None` means that only the library can do it.
"""

import math

from optimcore.fusion.protocol import INNER, OUTER
from optimcore.fusion.trace import operations
from optimcore.fusion.trace.dtypes import FLOAT, INT
from optimcore.fusion.trace.graph import IN_MEMORY, Graph, Node

Shape = tuple[int, ...]


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, length in enumerate(shape) if length != 1]


def _collapsed(shape: Shape, *axes: int) -> Shape:
    return tuple(1 if axis in axes else length for axis, length in enumerate(shape))


def reshape(graph: Graph, node: Node, shape: Shape) -> Node | None:
    """Add or remove axes of length 1. Any other change would move the lines."""
    old = node.shape or ()
    if shape == old:
        return node
    if not shape or [n for n in shape if n != 1] != [n for n in old if n != 1]:
        return None
    if node.shape is None or node.op == "fill":
        return broadcast(graph, node, shape)
    if not graph.has_lines:
        return None
    source = node.args[0] if node.op == "reshape" else node
    return graph.node("reshape", (source,), shape, node.dtype, node.place)


def broadcast(graph: Graph, node: Node, shape: Shape) -> Node | None:
    """Repeat `node` to fill `shape`, which it must fit."""
    if node.shape is None or node.op == "fill":
        return operations.fill(graph, node.args[0] if node.shape is not None else node, shape, node)
    if math.prod(node.shape) == math.prod(shape):
        return reshape(graph, node, shape)
    if not graph.has_lines or 0 in shape:
        return None
    if math.prod(node.shape) == 1:
        if node.dtype == INT:  # A register would round it.
            return None
        only = operations.cast(graph, operations.reduce(graph, "max", node), node.dtype, node.place)
        return operations.fill(graph, only, shape, node)
    inner = _long_axes(shape)[-1]
    source: Node | None
    if ((1,) * (len(shape) - len(node.shape)) + node.shape)[inner] == 1:
        source, span = broadcast(graph, node, _collapsed(shape, inner)), OUTER
    else:
        source, span = (node if math.prod(node.shape) == shape[inner] else None), INNER
    if source is None:
        return None
    # Kernels read a copy: it is contiguous, and the commit cannot overwrite it under them.
    if source.op in IN_MEMORY:
        source = graph.node("astype", (source,), source.shape, source.dtype, source.place)
    return graph.node("broadcast", (source,), shape, node.dtype, node.place, span)


def can_reduce(graph: Graph, shape: Shape, axes: Shape) -> bool:
    """Whether `reduce` takes these axes: the last ones, and perhaps all but one of the others."""
    kept = [axis for axis in _long_axes(shape) if axis not in axes]
    if not kept:
        return True
    is_before = any(axis < kept[-1] and shape[axis] != 1 for axis in axes)
    return graph.has_lines and 0 not in shape and (len(kept) == 1 or not is_before)


def reduce(graph: Graph, name: str, node: Node, axes: Shape) -> Node:
    """Reduce in float64: to a scalar if no long axis is left, and else keeping `axes` as 1s."""
    shape = node.shape or ()
    long = _long_axes(shape)
    if set(long) <= set(axes):
        return operations.reduce(graph, name, node)
    wide = operations.cast(graph, node, FLOAT, node.place)
    if set(long).isdisjoint(axes):
        return wide
    # What is left says how the result is indexed.
    left, span = (long[-1:], OUTER) if long[-1] in axes else (long[:-1], INNER)
    result = graph.node(
        "reduce", (wide,), _collapsed(shape, *left), FLOAT, node.place, (name, span)
    )
    return reduce(graph, name, result, axes)
