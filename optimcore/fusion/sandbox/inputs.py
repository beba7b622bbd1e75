"""Make a value from a rule's surroundings an input, which the plan takes anew at each step."""

from typing import Any

import numpy as np

from optimcore.arrays.memory import place_of
from optimcore.fusion.sandbox.guards import Read
from optimcore.fusion.trace import calls, operations
from optimcore.fusion.trace.graph import Graph
from optimcore.fusion.trace.tracer import Tracer


def as_input(graph: Graph, read: Read) -> Any:
    """Return the tracer for a number or an array."""
    value = read.value
    if isinstance(value, int | float | np.generic):
        return Tracer(graph, calls.record(graph, read, (), {}))
    node = graph.node("captured", (), value.shape, value.dtype, place_of(value), read)
    return Tracer(graph, operations.as_operand(graph, graph.known(node, value))).read_only()
