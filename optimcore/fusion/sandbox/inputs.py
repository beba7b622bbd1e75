"""Make a value from a rule's surroundings an input, which the plan takes anew at each step."""

from typing import Any

import numpy as np

from optimcore.arrays.memory import place_of, to_numpy
from optimcore.arrays.tensors import is_tensor
from optimcore.fusion.sandbox.guards import Read
from optimcore.fusion.trace import calls, operations
from optimcore.fusion.trace.graph import Graph
from optimcore.fusion.trace.tracer import Tracer


def as_input(graph: Graph, read: Read) -> Any:
    """Return the tracer for a number or an array."""
    value = read.value
    if isinstance(value, int | float | np.generic):
        return Tracer(graph, calls.record(graph, read, (), {}))
    current = (lambda: to_numpy(read().resolve_neg())) if is_tensor(value) else read
    value = current()
    node = graph.node("captured", (), value.shape, value.dtype, place_of(value), current)
    return Tracer(graph, operations.as_operand(graph, graph.known(node, value))).read_only()
