"""The engine: trace a step into a graph, cut it into a plan, and run the plan on a back end.

The names here are all that a back end sees.
"""

from optimcore.fusion.protocol import (
    ArrayPass,
    Backend,
    Buffer,
    Executable,
    Kernel,
    Operation,
    Program,
    Row,
    ScalarBatch,
    ScalarPass,
    Segment,
)

__all__ = [
    "ArrayPass",
    "Backend",
    "Buffer",
    "Executable",
    "Kernel",
    "Operation",
    "Program",
    "Row",
    "ScalarBatch",
    "ScalarPass",
    "Segment",
]
