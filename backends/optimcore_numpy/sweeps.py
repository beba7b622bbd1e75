"""Cut an array pass into tasks. The cuts depend on shapes alone, and so do the results."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from optimcore.arrays import BLOCK_SIZE
from optimcore.fusion import INNER, ArrayPass, Kernel, Program, Row
from optimcore_numpy import tables
from optimcore_numpy.expressions import SIZES
from optimcore_numpy.jit import Recipe
from optimcore_numpy.kernels import write_array_kernel
from optimcore_numpy.listing import SHARES, write_lister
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


def _task_size(shape: tuple[int, ...], multiple: int = 1) -> int:
    if len(shape) != 2 or not 0 < shape[1] <= _LARGEST_STRIP // 2:
        return _TASK
    rows = min(max(_STRIP_ROWS, _TASK // shape[1]), _LARGEST_STRIP // shape[1])
    least = max(BLOCK, multiple // math.gcd(multiple, shape[1]))
    if least > max(rows, BLOCK) and least * shape[1] > 4 * _LARGEST_STRIP:
        return _TASK
    return max(rows - rows % least, least) * shape[1]


def _whole_lines(inner: int) -> int:
    """Return the size of a task of whole lines: so many that its partial vectors are small."""
    return max(_STRIP_ROWS, _TASK // inner // BLOCK * BLOCK) * inner


def _cut(row: Row, kernel: Kernel) -> tuple[int, int, int]:
    """Return the size of a row, the length of its lines if they matter, and the size of a task."""
    if kernel.listed:
        return SHARES, math.prod(row.shape[1:]), 1
    if kernel.in_blocks:
        return math.prod(row.shape), row.inner, _task_size(row.shape, BLOCK_SIZE)
    if kernel.spans:
        return math.prod(row.shape), row.inner, _whole_lines(row.inner)
    return math.prod(row.shape), 0, _task_size(row.shape)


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
        registers, always = tables.address(program.registers), tables.address(_ALWAYS)
        self._tables: list[NDArray[Any]] = []  # The tasks hold only their addresses.
        tasks, costs = [], []
        lists: list[int] = []
        listed_cost = 0
        folds = defaultdict(list)
        partials = largest = 0
        for kernel, group in work.rows.items():
            spanned = [stream for stream, span in enumerate(kernel.spans or kernel.listed) if span]
            masks = [sum(1 << s for s in used) for used in (kernel.loaded, kernel.stored, spanned)]
            columns = [(x, s) for x, _, s in kernel.axis_reductions if kernel.spans[s] == INNER]
            itemsize = max(map(SIZES.__getitem__, kernel.streams), default=0)
            shapes, *indices, whens, listings = zip(*group, strict=True)
            buffers, scalars, results = (np.array(x, np.int64) for x in indices)
            cuts = {
                x: _cut(row, kernel) for x, row in dict(zip(shapes, group, strict=True)).items()
            }
            size, inner, step = np.array([cuts[shape] for shape in shapes], np.int64).T
            staged = inner if kernel.listed else np.minimum(size, step)
            largest = max(largest, int(staged.max()) * itemsize)

            row_views = views + buffers * tables.View.size
            operands = np.hstack([row_views, registers + 8 * scalars])
            own = tables.address(operands) + 8 * operands.shape[1] * np.arange(len(group))
            when = [always if x is None else registers + 8 * x for x in whens]
            common = (code[write_array_kernel, kernel], len(kernel.streams), *masks)
            listing: Any = 0, 0, 0
            if kernel.listed:
                buffer, length = np.array(listings, np.int64).T
                at = views + buffer * tables.View.size
                listing = code[write_lister, kernel.listed], at, registers + 8 * length
            rows = tables.filled(
                tables.Row, *common, own, own + 8 * len(kernel.streams), when, inner, *listing
            )
            self._tables += [operands, rows]

            counts, stride = -(-size // step), 8 * (len(kernel.reductions) + len(columns) * inner)
            end = partials + np.cumsum(counts * stride)
            first, partials = end - counts * stride, int(end[-1])
            of = np.repeat(np.arange(len(group)), counts)  # The row of each task.
            number = np.arange(len(of)) - (np.cumsum(counts) - counts)[of]
            at, start = tables.address(rows) + of * tables.Row.size, number * step[of]
            count, result = np.minimum(step[of], size[of] - start), first[of] + number * stride[of]
            costs.append(count + _TASK_OVERHEAD)
            if kernel.listed:  # How much of each array will be listed is not known.
                whole = np.array([math.prod(shape) for shape in shapes])[of]
                count, costs[-1] = SHARES, np.minimum(whole // SHARES, _TASK) + _TASK_OVERHEAD
                lists += at[::SHARES].tolist()
                listed_cost += int(costs[-1].sum())
            tasks.append(tables.filled(tables.Task, at, start, count, result))
            for position, (name, _) in enumerate(kernel.reductions):
                fold = registers + 8 * results[:, position], first + 8 * position, end, stride, 0
                folds[name].append(tables.filled(tables.Fold, *fold))
            for position, (name, stream) in enumerate(columns):
                offset = 8 * (len(kernel.reductions) + position * inner)
                fold = row_views[:, stream], first + offset, end, stride, inner
                folds[name].append(tables.filled(tables.Fold, *fold))

        self._partials = np.zeros(partials // 8)
        self._tasks = np.concatenate(tasks)
        self._tasks["results"] += tables.address(self._partials)
        self.folds: dict[str, NDArray[Any]] = {}
        for name, lines in folds.items():
            self.folds[name] = table = np.concatenate(lines)
            table["first"] += tables.address(self._partials)
            table["end"] += tables.address(self._partials)

        cost = np.concatenate(costs)
        batch_of_task = (np.cumsum(cost) - cost) // _TASK
        self._bounds = np.append(np.flatnonzero(np.diff(batch_of_task, prepend=-1)), len(cost))
        self.most_threads = max(1, min(int(cost.sum()) // _WORK_PER_THREAD, len(self._bounds) - 1))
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
        self._lists = np.array(lists, np.int64)
        record["lists"], record["list_count"] = tables.address(self._lists), len(lists)
        record["least_listed"] = 2 * _WORK_PER_THREAD - (int(cost.sum()) - listed_cost)
        self.use_threads(1)

    def use_threads(self, count: int) -> None:
        """Run on at most `count` threads from now on."""
        count = min(count, self.most_threads)
        # Only strided arrays touch this memory; for the others it never gets pages.
        staging = np.empty(count * int(self.record["staging_per_thread"]) + 64, np.uint8)
        self.record["threads"] = 1
        self.record["staging"], self._staging = -(-tables.address(staging) // 64) * 64, staging
        self.record["threads"] = count
