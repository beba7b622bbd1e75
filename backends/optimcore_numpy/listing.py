"""Run a kernel on the listed rows of its arrays."""

from optimcore_numpy import tables
from optimcore_numpy.driver import write_task
from optimcore_numpy.ir import Function, Module
from optimcore_numpy.jit import Target

SHARES = 16
"""The tasks of one list. Their number is fixed, so sums depend on its length alone."""

_ROWS_AHEAD, _MOST_BYTES_AHEAD = 4, 1024
"""The processor cannot guess the next row, but it can follow a long one."""


def write_lister(module: Module, target: Target) -> Function:
    """`lister(task, sweep, staging)`: make a task of each row in one share of the list."""
    run_task = write_task(module)
    f = module.function("lister", 3)
    share, (sweep, staging) = tables.Task(f.args[0]), f.args[1:]
    row, task = tables.Row(share.row), tables.Task(f.stack(len(tables.Task.offsets)))
    length, width = f.load(row.length, "double").to("fptosi", "i64"), row.inner
    first, end = length * share.start // share.count, length * (share.start + 1) // share.count
    task.row, task.results = share.row, share.results
    with f.when(row.stored == 0):  # Then every stream holds only the listed rows.
        task.start, task.count = 0, (end - first) * width
        f.call(run_task, task.at, sweep, staging, first * width)
        f.leave()
    task.count, indices = width, tables.View(row.indices).address
    for entry in f.range(first, end):
        with f.when(entry + _ROWS_AHEAD < length):
            coming = f.load(indices + (entry + _ROWS_AHEAD) * 8) * width
            for stream in f.range(0, row.stream_count):
                with f.when((row.spanned >> stream) & 1 == 0):
                    view = tables.View(f.load(row.views + stream * 8))
                    at, size = view.address + coming * view.itemsize, width * view.itemsize
                    size = (size < _MOST_BYTES_AHEAD).choose(size, _MOST_BYTES_AHEAD)
                    for line in f.range(at & -64, at + size, 64):
                        f.prefetch(line)
        task.start = f.load(indices + entry * 8) * width
        f.call(run_task, task.at, sweep, staging, entry * width)
    return f
