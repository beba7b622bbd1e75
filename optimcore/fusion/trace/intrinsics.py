"""The nodes of our own array functions, which no array library has."""

from collections.abc import Callable

import numpy as np

from optimcore.arrays.bits import block_count
from optimcore.arrays.memory import HOST
from optimcore.fusion.trace import operations
from optimcore.fusion.trace.graph import Graph, Node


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


BY_NAME: dict[str, Callable[..., Node]] = {
    "flat_index": _flat_index,
    "bitcast": _bitcast,
    "convert": _convert,
    "block_max": _block_max,
    "spread": _spread,
}
