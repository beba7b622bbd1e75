"""The nodes of our own array functions, which no array library has."""

from collections.abc import Callable

import numpy as np

from optimcore.arrays.bits import block_count
from optimcore.arrays.memory import HOST
from optimcore.fusion.trace import operations
from optimcore.fusion.trace.dtypes import FLOAT
from optimcore.fusion.trace.graph import ROUGH, Graph, Node


def _flat_index(graph: Graph, x: Node, dtype: str) -> Node:
    if not x.shape:
        return operations.cast(graph, graph.constant(0), np.dtype(dtype), x.place or HOST)
    # Each array has its own, or all that share one would be joined into a single kernel.
    return graph.node("index", (), x.shape, np.dtype(dtype), x.place, x.index)


def _bitcast(graph: Graph, x: Node, dtype: str) -> Node:
    return graph.node("bitcast", (x,), x.shape, np.dtype(dtype), x.place)


def _convert(graph: Graph, x: Node, dtype: str) -> Node:
    return operations.cast(graph, x, np.dtype(dtype), x.place)


def _block_max(graph: Graph, x: Node) -> Node:
    return graph.node("block_max", (x,), (block_count(x.shape or ()),), x.dtype, x.place)


def _spread(graph: Graph, x: Node, shape: tuple[int, ...]) -> Node:
    return graph.node("spread", (x,), tuple(shape), x.dtype, x.place)


def _rough_norm(graph: Graph, x: Node) -> Node:
    """Of a float32 array: its norm in float64, whose last digits may be those of float32."""
    wide = operations.cast(graph, x, FLOAT, x.place)
    squares = graph.node("multiply", (wide, wide), x.shape, FLOAT, x.place)
    total = graph.node("sum", (squares,), None, FLOAT, x.place, ROUGH)
    return graph.node("sqrt", (total,), None, FLOAT, x.place)


BY_NAME: dict[str, Callable[..., Node]] = {
    "flat_index": _flat_index,
    "bitcast": _bitcast,
    "convert": _convert,
    "block_max": _block_max,
    "spread": _spread,
    "rough_norm": _rough_norm,
}
