"""A kernel as a loop: over contiguous elements, or over the lines of a scalar batch."""

import math

from optimcore.fusion import Kernel
from optimcore_numpy import tables
from optimcore_numpy.expressions import (
    OPERATIONS,
    SIZES,
    convert,
    evaluate,
    load_element,
    store_element,
)
from optimcore_numpy.ir import Function, Module, Value, Variable, vector
from optimcore_numpy.jit import Target

REDUCTIONS = {
    "sum": (0.0, OPERATIONS["add"]),
    "max": (-math.inf, OPERATIONS["maximum"]),
    "min": (math.inf, OPERATIONS["minimum"]),
}
"""Where each starts, and how it takes in a value."""


def _scalars(f: Function, kernel: Kernel, target: Target, addresses: Value) -> dict[int, Value]:
    return {
        position: convert(
            f.load(f.load(addresses + 8 * args[0]), "double"), "float64", dtype, target
        )
        for position, (name, dtype, args) in enumerate(kernel.operations)
        if name == "scalar"
    }


def write_array_kernel(module: Module, target: Target, kernel: Kernel) -> Function:
    """`kernel(streams, scalars, count, results)`: the first two are arrays of addresses."""
    f = module.function(f"kernel{len(module.functions)}", 4)
    stream_addresses, scalar_addresses, count, results = f.args
    streams = [f.load(stream_addresses + 8 * stream) for stream in range(len(kernel.streams))]
    scalars = _scalars(f, kernel, target, scalar_addresses)
    reductions = [REDUCTIONS[name] for name, _ in kernel.reductions]

    def sweep(start: Value | int, stop: Value, lanes: int, totals: list[Variable]) -> None:
        spread = {position: f.pack([scalar] * lanes) for position, scalar in scalars.items()}
        for index in f.range(start, stop, lanes):
            at = [base + index * SIZES[t] for base, t in zip(streams, kernel.streams, strict=True)]
            loaded = {s: load_element(at[s], kernel.streams[s], lanes) for s in kernel.loaded}
            values = evaluate(kernel, target, loaded.__getitem__, spread)
            for stream, position in kernel.stores:
                store_element(at[stream], values[position])
            for total, (name, position) in zip(totals, kernel.reductions, strict=True):
                total.set(REDUCTIONS[name][1](total.get(), values[position]))

    # A sum waits for the one before, so a kernel that only reduces keeps more of them going.
    lanes = target.vector_bytes // (4 if kernel.stores else 2)
    whole = count - count % lanes
    by_lane = [f.variable(f.constant(start, vector("double", lanes))) for start, _ in reductions]
    sweep(0, whole, lanes, by_lane)
    totals = []
    for partial, (_, combine) in zip(by_lane, reductions, strict=True):
        value = partial.get()
        while value.lanes > 2:
            half = value.lanes // 2
            halves = value.shuffle(value, range(half)), value.shuffle(value, range(half, 2 * half))
            value = combine(*halves)
        totals.append(f.variable(combine(value.lane(0), value.lane(1))))
    sweep(whole, count, 1, totals)
    for position, total in enumerate(totals):
        f.store(results + 8 * position, total)
    return f


def write_scalar_kernel(module: Module, target: Target, kernel: Kernel) -> Function:
    """A command whose table has the addresses of a result and its operands on each line."""
    f = module.function(f"scalars{len(module.functions)}", 1)
    command = tables.Command(f.args[0])
    table, width = command.table, 8 * len(kernel.operations)
    for line in f.range(table, table + command.count * width, width):
        values = evaluate(kernel, target, f.constant, _scalars(f, kernel, target, line + 8))
        f.store(f.load(line), convert(values[-1], kernel.operations[-1].dtype, "float64", target))
    return f


def write_fold(module: Module, target: Target, reduction: str) -> Function:
    """A command that combines the tasks' partial results, in an order that no thread affects."""
    f = module.function(f"fold_{reduction}", 1)
    command = tables.Command(f.args[0])
    start, combine = REDUCTIONS[reduction]
    for index in f.range(0, command.count):
        fold = tables.Fold(command.table, index)
        total = f.variable(f.constant(start, "double"))
        for partial in f.range(fold.first, fold.end, fold.stride):
            total.set(combine(total.get(), f.load(partial, "double")))
        f.store(fold.result, total)
    return f


def write_guards(module: Module, target: Target) -> Function:
    """A command whose table has a register's address and number on each line."""
    f = module.function("guards", 1)
    command = tables.Command(f.args[0])
    for line in f.range(command.table, command.table + command.count * 16, 16):
        with f.when(f.load(f.load(line), "double") == 0.0):
            f.leave(f.load(line + 8))
    return f
