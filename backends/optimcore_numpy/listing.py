"""Run a kernel on the listed rows of its arrays."""

import functools
import operator

from optimcore_numpy import tables
from optimcore_numpy.driver import write_task
from optimcore_numpy.ir import Function, Module, Value
from optimcore_numpy.jit import Target

SHARES = 16
"""The tasks of one list. Their number is fixed, so sums depend on its length alone."""

_ROWS_AHEAD, _MOST_BYTES_AHEAD = 8, 1024
"""The processor cannot guess the next row, but it can follow a long one."""


def write_lister(module: Module, target: Target, listed: tuple[bool, ...]) -> Function:
    """`lister(task, sweep, staging)`: make a task of each row in one share of the list."""
    run_task = write_task(module)
    f = module.function(f"lister{len(module.functions)}", 3)
    share, (sweep, staging) = tables.Task(f.args[0]), f.args[1:]
    row, task = tables.Row(share.row), tables.Task(f.stack(len(tables.Task.offsets)))
    length, width = f.load(row.length, "double").to("fptosi", "i64"), row.inner
    first, end = length * share.start // share.count, length * (share.start + 1) // share.count
    task.row, task.results = share.row, share.results
    with f.when(row.stored == 0):  # Then every stream holds only the listed rows.
        task.start, task.count = 0, (end - first) * width
        f.call(run_task, task.at, sweep, staging, first * width)
        f.leave()
    task.count, indices, kernel = width, tables.View(row.indices).address, row.kernel
    views = [tables.View(f.load(row.views + 8 * stream)) for stream in range(len(listed))]
    bases, sizes = [x.address for x in views], [x.itemsize * width for x in views]
    is_plain = functools.reduce(operator.and_, [x.layout == tables.CONTIGUOUS for x in views])
    streams = f.stack(len(listed))

    def prefetch(entry: Value) -> None:
        index = f.load(indices + (entry < end).choose(entry, first) * 8)
        for base, size in (pair for *pair, x in zip(bases, sizes, listed, strict=True) if not x):
            at, most = base + index * size, _MOST_BYTES_AHEAD
            for line in f.range(at & -64, at + (size < most).choose(size, most), 64):
                f.prefetch(line)

    with f.when(first < end):
        for entry in f.range(first, first + _ROWS_AHEAD):
            prefetch(entry)
    for entry in f.range(first, end):
        prefetch(entry + _ROWS_AHEAD)
        index = f.load(indices + entry * 8)
        task.start = index * width
        with f.when(is_plain):  # For a short row, `run_task` would be much of the time.
            for stream, (base, size) in enumerate(zip(bases, sizes, strict=True)):
                f.store(streams + 8 * stream, base + (entry if listed[stream] else index) * size)
            f.call(kernel, streams, task.at)
        with f.when(~is_plain):
            f.call(run_task, task.at, sweep, staging, entry * width)
    return f
