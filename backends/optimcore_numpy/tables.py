"""The records that Python fills in and generated code follows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from optimcore_numpy.ir import Struct

CONTIGUOUS, STRIDED, ABSENT = range(3)
"""The layouts of a bound array."""

OTHER_DEVICE, SHARED, EXCLUSIVE = range(3)
"""The roles of a buffer."""

View = Struct(
    # What an array must be.
    *("role", "ndim", "shape", "type_number", "itemsize", "nbytes"),
    "presence",  # The address of a register, or 0 if it may not be absent.
    "length",  # The address of a register, if the first axis may have any length.
    "mover",  # The function that copies its elements when they are strided.
    # What is bound now.
    *("refused", "layout", "address", "strides", "low", "high"),
)

Binding = Struct(
    "views",
    "stale",  # An exclusive array has moved since the index below was made, or a mover is needed.
    *("lows", "highs", "extent_count"),  # Their starts, sorted, and the furthest end so far.
)

Command = Struct("function", "table", "count")
"""A part of a segment: `function(command)` returns nonzero to stop the segment."""

Row = Struct(
    *("kernel", "stream_count"),
    *("loaded", "stored", "spanned"),  # A bit for each stream.
    *("views", "scalars"),  # Arrays of addresses.
    "when",  # The address of a register.
    "inner",  # The length of a line, or of a listed row.
    *("lister", "indices", "length"),  # For listed rows: what visits them, a view and a register.
)

Task = Struct("row", "start", "count", "results")
"""Consecutive elements of a row, counted in C order: whole blocks or lines, if it has spans.

Its results are a word for each reduction, and then a vector for each reduction over the lines. For
listed rows, it is the share number `start` of the list's `count` shares.
"""

Sweep = Struct(
    "tasks",
    *("bounds", "batch_count"),  # Threads take tasks in batches; this is where each one starts.
    "next_batch",
    *("threads", "pool", "work"),
    *("lists", "list_count"),  # Its `Row`s that visit listed rows.
    "least_listed",  # The elements that those must have for other threads to be worth waking.
    "zeros",  # What an absent array reads.
    *("staging", "staging_per_thread", "staging_per_stream"),  # Room for strided elements.
)
"""An array pass."""

Fold = Struct("result", "first", "end", "stride", "length")
"""Partial results to combine. With a length they are vectors, and the result is a view."""

Pool = Struct("busy", "sweep", "inside", "workers")

Worker = Struct(
    "pool",  # 0 while it has no thread.
    *("number", "lock", "ticket", "asleep", "dismissed", "native_id"),
    *(f"unused{i}" for i in range(9)),
)
"""Each is padded to have cache lines of its own."""


def address(array: NDArray[Any]) -> int:
    """Return where an array's elements are."""
    return int(array.__array_interface__["data"][0])


def filled(kind: Struct, *columns: Any) -> NDArray[Any]:
    """Return a table, given for each field a number or a column."""
    table = np.empty(np.broadcast(*columns).shape, kind.dtype)
    for field, column in zip(kind.offsets, columns, strict=True):
        table[field] = column
    return table
