"""Cut an array pass into tasks. The cuts depend on shapes alone, and so do the results."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from optimcore.fusion import INNER, ArrayPass, Program
from optimcore_numpy import tables
from optimcore_numpy.expressions import SIZES
from optimcore_numpy.jit import Recipe
from optimcore_numpy.kernels import write_array_kernel
from optimcore_numpy.pool import pool
from optimcore_numpy.strides import BLOCK

_TASK = 16 * 1024
"""Elements that are worth a trip to the shared counter."""
_STRIP_ROWS, _LARGEST_STRIP = 64, 128 * 1024
"""A transposed matrix is read in strips: tall enough to use whole cache lines, yet in cache."""
_WORK_PER_THREAD = 48 * 1024
"""Fewer elements are done before another thread could wake."""
_TASK_OVERHEAD = 64
"""What starting a task costs, in elements."""

_ALWAYS = np.ones(1)


def _task_size(shape: tuple[int, ...]) -> int:
    if len(shape) != 2 or not 0 < shape[1] <= _LARGEST_STRIP // 2:
        return _TASK
    rows = min(max(_STRIP_ROWS, _TASK // shape[1]), _LARGEST_STRIP // shape[1])
    return max(rows - rows % BLOCK, BLOCK) * shape[1]


def _whole_lines(inner: int) -> int:
    """Return the size of a task of whole lines: so many that its partial vectors are small."""
    return max(_STRIP_ROWS, _TASK // inner // BLOCK * BLOCK) * inner


class Sweep:
    """The tables of one array pass.

    Attributes:
        record: Its `tables.Sweep`.
        folds: For each kind of reduction, the table that finishes them.
        most_threads: How many threads it has work for.
    """

    def __init__(
        self, work: ArrayPass, program: Program, views: int, code: dict[Recipe, int]
    ) -> None:
        registers = tables.address(program.registers)
        rows = [(kernel, row) for kernel, group in work.rows.items() for row in group]
        self._rows = np.zeros(len(rows), tables.Row.dtype)
        self._operands = np.zeros(sum(len(r.buffers) + len(r.scalars) for _, r in rows), np.int64)
        rows_at, operands_at = tables.address(self._rows), tables.address(self._operands)
        always = tables.address(_ALWAYS)
        operands: list[int] = []
        records: list[tuple[int, ...]] = []
        tasks = []
        folds = defaultdict(list)
        partials = largest = 0
        for kernel, group in work.rows.items():
            spanned = [stream for stream, span in enumerate(kernel.spans) if span]
            masks = [sum(1 << s for s in used) for used in (kernel.loaded, kernel.stored, spanned)]
            columns = [(x, s) for x, _, s in kernel.axis_reductions if kernel.spans[s] == INNER]
            common = (code[write_array_kernel, kernel], len(kernel.streams), *masks)
            itemsize = max(map(SIZES.__getitem__, kernel.streams), default=0)
            for row in group:
                size, inner = math.prod(row.shape), row.inner if spanned else 0
                step = _whole_lines(inner) if spanned else _task_size(row.shape)
                stride = 8 * (len(kernel.reductions) + len(columns) * inner)
                largest = max(largest, min(size, step) * itemsize)
                first, at = partials, rows_at + len(records) * tables.Row.size
                for start in range(0, size, step):
                    tasks.append((at, start, min(step, size - start), partials))
                    partials += stride
                for position, (name, _) in enumerate(kernel.reductions):
                    result = registers + 8 * row.results[position]
                    folds[name].append((result, first + 8 * position, partials, stride, 0))
                for position, (name, stream) in enumerate(columns):
                    view = views + row.buffers[stream] * tables.View.size
                    offset = 8 * (len(kernel.reductions) + position * inner)
                    folds[name].append((view, first + offset, partials, stride, inner))
                own = operands_at + 8 * len(operands)
                when = always if row.when is None else registers + 8 * row.when
                records.append((*common, own, own + 8 * len(row.buffers), when, inner))
                operands += [views + buffer * tables.View.size for buffer in row.buffers]
                operands += [registers + 8 * register for register in row.scalars]
        self._rows[:], self._operands[:] = records, operands

        self._partials = np.zeros(partials // 8)
        self._tasks = np.array(tasks, tables.Task.dtype)
        self._tasks["results"] += tables.address(self._partials)
        self.folds: dict[str, NDArray[Any]] = {}
        for name, lines in folds.items():
            self.folds[name] = table = np.array(lines, tables.Fold.dtype)
            table["first"] += tables.address(self._partials)
            table["end"] += tables.address(self._partials)

        costs = self._tasks["count"] + _TASK_OVERHEAD
        batch_of_task = (np.cumsum(costs) - costs) // _TASK
        self._bounds = np.append(np.flatnonzero(np.diff(batch_of_task, prepend=-1)), len(tasks))
        self.most_threads = max(1, min(int(costs.sum()) // _WORK_PER_THREAD, len(self._bounds) - 1))
        self._zeros = np.zeros(largest, np.uint8)
        self.record = record = np.zeros((), tables.Sweep.dtype)
        record["tasks"], record["bounds"] = (
            tables.address(self._tasks),
            tables.address(self._bounds),
        )
        record["batch_count"], record["zeros"] = len(self._bounds) - 1, tables.address(self._zeros)
        record["pool"], record["staging_per_stream"] = pool.address, -(-largest // 64) * 64
        record["staging_per_thread"] = record["staging_per_stream"] * max(
            len(k.streams) for k in work.rows
        )
        self.use_threads(1)

    def use_threads(self, count: int) -> None:
        """Run on at most `count` threads from now on."""
        count = min(count, self.most_threads)
        # Only strided arrays touch this memory; for the others it never gets pages.
        staging = np.empty(count * int(self.record["staging_per_thread"]) + 64, np.uint8)
        self.record["threads"] = 1
        self.record["staging"], self._staging = -(-tables.address(staging) // 64) * 64, staging
        self.record["threads"] = count
