"""The generated code around the kernels: commands, tasks, and the threads that share them."""

import contextlib
from collections.abc import Iterator
from typing import Any

from optimcore_numpy import tables
from optimcore_numpy.ir import Function, Module
from optimcore_numpy.jit import Target
from optimcore_numpy.tables import ABSENT, STRIDED

MOST_STREAMS = 63

# About 50 microseconds. Longer would take the cores from the matmuls that follow a step; shorter
# would put the workers to sleep between the passes of one.
_SPINS_BEFORE_SLEEP = 2000
_FLUSH_TO_ZERO, _DENORMALS_ARE_ZERO = 0x8000, 0x40


def write_segment(module: Module, target: Target) -> Function:
    """`segment(commands)`: run them until one has no function or returns nonzero."""
    f = module.function("segment", 1)
    at = f.variable(f.args[0])
    with f.loop(lambda: tables.Command(at).function != 0):
        stopped = f.call(tables.Command(at).function, at)
        with f.when(stopped != 0):
            f.leave(stopped)
        at.set(at + tables.Command.size)
    return f


def write_sweep(module: Module, target: Target) -> Function:
    """A command that runs an array pass. The caller works too, and waits for no sleeper."""
    work = _write_work(module, target)
    f = module.function("sweep", 1)
    sweep = tables.Sweep(tables.Command(f.args[0]).table)
    sweep.next_batch, sweep.work = 0, f.emit("i64", f"ptrtoint ptr @{work.name} to i64")
    listed = f.variable(0)
    for index in f.range(0, sweep.list_count):
        row = tables.Row(f.load(sweep.lists + index * 8))
        listed.set(listed + f.load(row.length, "double").to("fptosi", "i64") * row.inner)
    with f.when((sweep.threads > 1) & (listed >= sweep.least_listed)):
        pool = tables.Pool(sweep.pool)
        # If another Python thread's step has the workers, this one does without.
        with f.when(f.atomic("xchg", pool.address_of("busy"), 1) == 0):
            f.atomic("xchg", pool.address_of("sweep"), sweep.at)
            for index in f.range(0, sweep.threads - 1):
                _wake(f, tables.Worker(pool.workers, index))
            f.call(work, sweep.at, 0)
            f.atomic("xchg", pool.address_of("sweep"), 0)
            spins = f.variable(0)
            with f.loop(lambda: f.atomic("load", pool.address_of("inside")) != 0):
                _pause(f, target)
                spins.set(spins + 1)
                with f.when(spins > _SPINS_BEFORE_SLEEP):  # It may be waiting for this very core.
                    f.call("SwitchToThread" if "windows" in target.triple else "sched_yield")
            f.atomic("xchg", pool.address_of("busy"), 0)
            f.leave()
    f.call(work, sweep.at, 0)
    return f


def _wake(f: Function, worker: Any) -> None:
    f.atomic("add", worker.address_of("ticket"), 1)
    with f.when(f.atomic("xchg", worker.address_of("asleep"), 0) != 0):
        f.call("PyThread_release_lock", worker.lock, returns="void")


def write_dismiss(module: Module, target: Target) -> Function:
    """`dismiss(worker)`: have its thread end, after any pass that it is helping with."""
    f = module.function("dismiss", 1)
    worker = tables.Worker(f.args[0])
    f.atomic("xchg", worker.address_of("dismissed"), 1)
    _wake(f, worker)
    return f


def write_worker(module: Module, target: Target) -> Function:
    """The life of a worker thread: spin briefly, sleep, and help whenever its ticket changes."""
    f = module.function("worker", 1)
    worker = tables.Worker(f.args[0])
    pool, ticket, asleep = tables.Pool(worker.pool), *map(worker.address_of, ("ticket", "asleep"))
    seen, spins = f.variable(0), f.variable(0)
    worker.native_id = f.call("PyThread_get_thread_native_id")
    with f.loop(lambda: f.atomic("load", worker.address_of("dismissed")) == 0):
        _pause(f, target)
        spins.set(spins + 1)
        with f.when(spins > _SPINS_BEFORE_SLEEP):
            # Whoever clears `asleep` owes one release of the lock, unless it is this thread.
            f.atomic("xchg", asleep, 1)
            must_wait = f.variable(f.atomic("load", ticket) == seen)
            with f.when(~must_wait):
                must_wait.set(f.atomic("xchg", asleep, 0) == 0)
            with f.when(must_wait):
                f.call("PyThread_acquire_lock", worker.lock, 1)
            spins.set(0)
        latest = f.atomic("load", ticket)
        with f.when(latest != seen):
            seen.set(latest)
            f.atomic("add", pool.address_of("inside"), 1)
            sweep = tables.Sweep(f.atomic("load", pool.address_of("sweep")))
            with f.when(sweep.at != 0), f.when(worker.number < sweep.threads):
                f.call(sweep.work, sweep.at, worker.number)
            f.atomic("sub", pool.address_of("inside"), 1)
            spins.set(0)
    f.atomic("xchg", worker.address_of("pool"), 0)
    return f


def _pause(f: Function, target: Target) -> None:
    if target.is_x86:
        f.call("llvm.x86.sse2.pause", returns="void")
    elif target.is_arm:
        f.call("llvm.aarch64.isb", f.constant(15, "i32"), returns="void")


def _write_work(module: Module, target: Target) -> Function:
    """`work(sweep, thread)`: take batches of tasks until none is left."""
    run_task = write_task(module)
    f = module.function("work", 2)
    sweep, thread = tables.Sweep(f.args[0]), f.args[1]
    staging = sweep.staging + thread * sweep.staging_per_thread
    with _without_subnormals(f, target):
        batch = f.variable(f.atomic("add", sweep.address_of("next_batch"), 1))
        with f.loop(lambda: batch < sweep.batch_count):
            bounds = sweep.bounds + batch * 8
            for index in f.range(f.load(bounds), f.load(bounds + 8)):
                task = tables.Task(sweep.tasks, index)
                lister = tables.Row(task.row).lister
                with f.when(lister == 0):
                    f.call(run_task, task.at, sweep.at, staging, 0)
                with f.when(lister != 0):
                    f.call(lister, task.at, sweep.at, staging)
            batch.set(f.atomic("add", sweep.address_of("next_batch"), 1))
    return f


@contextlib.contextmanager
def _without_subnormals(f: Function, target: Target) -> Iterator[None]:
    """Moments decay to subnormal numbers, on which many x86 processors are far slower."""
    if not target.is_x86:
        yield
        return
    before, during = f.stack(1), f.stack(1)
    f.call("llvm.x86.sse.stmxcsr", f.pointer(before), returns="void")
    f.store(during, f.load(before, "i32") | _FLUSH_TO_ZERO | _DENORMALS_ARE_ZERO)
    f.call("llvm.x86.sse.ldmxcsr", f.pointer(during), returns="void")
    yield
    f.call("llvm.x86.sse.ldmxcsr", f.pointer(before), returns="void")


def write_task(module: Module) -> Function:
    """`task(task, sweep, staging, offset)`: give the kernel contiguous memory for each stream.

    The streams that do not hold every element start at `offset`.
    """
    f = module.function(f"task{len(module.functions)}", 4)
    task, sweep, staging = tables.Task(f.args[0]), tables.Sweep(f.args[1]), f.args[2]
    row = tables.Row(task.row)
    with f.when(f.load(row.when, "double") == 0.0):
        f.leave()
    start, count, streams = task.start, task.count, f.stack(MOST_STREAMS)
    is_staged = f.variable(0)
    for stream in f.range(0, row.stream_count):
        view = tables.View(f.load(row.views + stream * 8))
        is_spanned = (row.spanned >> stream) & 1 != 0
        in_place = view.address + is_spanned.choose(f.args[3], start) * view.itemsize
        f.store(streams + stream * 8, (view.layout == ABSENT).choose(sweep.zeros, in_place))
        with f.when(view.layout == STRIDED):
            buffer = staging + stream * sweep.staging_per_stream
            f.store(streams + stream * 8, buffer)
            is_staged.set(is_staged | (f.constant(1) << stream))
            with f.when((row.loaded >> stream) & 1 != 0):
                f.call(view.mover, view.at, buffer, start, count, 0)
    f.call(row.kernel, streams, task.at)
    with f.when(is_staged & row.stored != 0):
        for stream in f.range(0, row.stream_count):
            with f.when(((is_staged & row.stored) >> stream) & 1 != 0):
                view = tables.View(f.load(row.views + stream * 8))
                f.call(view.mover, view.at, f.load(streams + stream * 8), start, count, 1)
    return f
