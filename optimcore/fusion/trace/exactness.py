"""Guards for what registers cannot do: hold large integers, and raise Python's errors.

A step that fails one is taken eagerly, so they add no plans. If that raises, later steps fuse.
"""

import math
from typing import Any

from optimcore.fusion.trace import operations
from optimcore.fusion.trace.dtypes import FLOAT, INT
from optimcore.fusion.trace.graph import LARGEST_EXACT_INTEGER, Graph, Node


def _apply(graph: Graph, name: str, *args: Any) -> Node:
    nodes = [arg if isinstance(arg, Node) else graph.constant(arg) for arg in args]
    if name not in ("logical_or", "logical_and", "logical_not"):
        nodes = [operations.cast(graph, node, FLOAT, node.place) for node in nodes]
    result = operations.primitive(graph, name, nodes)
    assert result is not None
    return result


def _is_below(graph: Graph, node: Node, limit: float) -> Node:
    return _apply(graph, "less", _apply(graph, "abs", node), limit)


def _require(graph: Graph, holds: Node, otherwise: str) -> None:
    for condition, _ in graph.branches:
        holds = _apply(graph, "logical_or", holds, _apply(graph, "logical_not", condition))
    before = len(graph.guards)
    if not graph.decide(graph.for_all(holds)):
        graph.refuse(otherwise)
    graph.requirements += len(graph.guards) - before


def fits_register(graph: Graph, node: Node) -> None:
    """Guard that a scalar, if it is an int64, is not rounded."""
    if node.shape is None and node.dtype == INT:
        if node.op == "multiply":  # In int64 it might wrap round to something small.
            node = _apply(graph, "multiply", *node.args)
        holds = _is_below(graph, node, float(LARGEST_EXACT_INTEGER))
        _require(graph, holds, "an integer is too large for a register")


def fits_int32(graph: Graph, number: Node) -> None:
    """Guard that a Python integer can meet an int32 array."""
    message = "a Python integer is too large for int32"
    if number.op != "constant":
        _require(graph, _is_below(graph, number, 2.0**31), message)
    elif not -(2**31) <= graph.evaluate(number) < 2**31:
        graph.refuse(message)


def is_nonzero(graph: Graph, divisor: Node) -> None:
    """Guard a scalar divisor."""
    if divisor.op != "constant" or not graph.evaluate(divisor):
        is_zero = _apply(graph, "equal", divisor, 0.0)
        _require(graph, _apply(graph, "logical_not", is_zero), "a number is divided by zero")


def python_power(graph: Graph, base: Node, exponent: Node) -> Node:
    """Return a float power, and guard that Python neither raises nor gives a complex number."""
    result = _apply(graph, "pow", base, exponent)
    holds = _is_below(graph, result, math.inf)
    for operand in (base, exponent):
        if operand.op != "constant":
            is_special = _apply(graph, "logical_not", _is_below(graph, operand, math.inf))
            holds = _apply(graph, "logical_or", holds, is_special)
    _require(graph, holds, "a power of Python numbers is not a finite float")
    return result
