"""A kernel as a loop: over contiguous elements, or over the lines of a scalar batch."""

import functools
import math
import operator
from collections.abc import Callable

from optimcore.fusion import Kernel
from optimcore_numpy import expressions, tables
from optimcore_numpy.expressions import OPERATIONS, SIZES, convert, evaluate, load_element
from optimcore_numpy.ir import Function, Module, Value, Variable, vector
from optimcore_numpy.jit import Target

_BYTES_AHEAD = 512
_STREAMS_IN_FLIGHT = 4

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


def _reciprocals(
    f: Function, kernel: Kernel, scalars: dict[int, Value]
) -> tuple[dict[int, Value], Value]:
    """Return the reciprocals of scalar divisors, and whether none is near the range's ends.

    Multiplying by one may change the last bit, so it is done only where the divider would be the
    bottleneck, and where no rounding to whole numbers could magnify that bit.
    """
    names = [operation.name for operation in kernel.operations]
    rounds = "floor" in names or any("int" in operation.dtype for operation in kernel.operations)
    pays = names.count("divide") + names.count("sqrt") > 2 and not rounds
    divisors = {args[1] for name, _, args in kernel.operations if pays and name == "divide"}
    reciprocals, in_range = {}, f.constant(True, "i1")
    for position in sorted(divisors & scalars.keys()):
        size = OPERATIONS["abs"](scalars[position])
        reciprocals[position] = size.like(1.0) / scalars[position]
        in_range &= (size > 2.0**-100) & (size < 2.0**100)
    return reciprocals, in_range


def write_array_kernel(module: Module, target: Target, kernel: Kernel) -> Function:
    """`kernel(streams, scalars, count, results)`: the first two are arrays of addresses."""
    f = module.function(f"kernel{len(module.functions)}", 4)
    stream_addresses, scalar_addresses, count, results = f.args
    streams = [f.load(stream_addresses + 8 * stream) for stream in range(len(kernel.streams))]
    scalars = _scalars(f, kernel, target, scalar_addresses)
    reciprocals, in_range = _reciprocals(f, kernel, scalars)
    anys = kernel.anys
    # An `any` gathers bits in integer lanes, which keeps up with memory where doubles would not.
    reductions = [
        ("i32", 0, operator.or_) if index in anys else ("double", *REDUCTIONS[name])
        for index, (name, _) in enumerate(kernel.reductions)
    ]

    def body(lanes: int) -> Callable[[Value, list[Variable]], None]:
        spread = {position: f.pack([scalar] * lanes) for position, scalar in scalars.items()}
        inverses = {position: f.pack([value] * lanes) for position, value in reciprocals.items()}

        def divide(x: Value, y: Value, divisor: int) -> Value:
            if divisor not in inverses:
                return x / y
            product = x * inverses[divisor]
            return product if lanes > 1 else in_range.choose(product, x / y)

        def write(index: Value, totals: list[Variable]) -> None:
            at = [base + index * SIZES[t] for base, t in zip(streams, kernel.streams, strict=True)]
            loaded = {s: load_element(at[s], kernel.streams[s], lanes) for s in kernel.loaded}
            # The processor's own prefetching stops at the end of each page.
            for stream in kernel.loaded if lanes > 1 else ():
                f.prefetch(at[stream] + _BYTES_AHEAD)
            values = evaluate(kernel, target, loaded.__getitem__, spread, divide)
            for stream, position in kernel.stores:
                expressions.store_element(at[stream], values[position])
            for nth, (_, position) in enumerate(kernel.reductions):
                value = values[anys[nth]].to("sext", "i32") if nth in anys else values[position]
                totals[nth].set(reductions[nth][2](totals[nth].get(), value))

        return write

    # One stream, and one chain of sums, leave the core waiting. A kernel that only reads few arrays
    # therefore goes through several parts of them at once.
    lanes = target.vector_bytes // 4
    parts = 1 if kernel.stores else max(_STREAMS_IN_FLIGHT // max(len(streams), 1), 1)
    length = in_range.choose(count // (parts * lanes) * lanes, 0)
    by_part = [
        [f.variable(f.constant(start, vector(kind, lanes))) for kind, start, _ in reductions]
        for _ in range(parts)
    ]
    write_vector, write_element = body(lanes), body(1)
    for index in f.range(0, length, lanes):
        for part, partials in enumerate(by_part):
            write_vector(index + length * part, partials)
    totals = []
    for position, (_, _, combine) in enumerate(reductions):
        value = functools.reduce(combine, [partials[position].get() for partials in by_part])
        while value.lanes > 2:
            half = value.lanes // 2
            halves = value.shuffle(value, range(half)), value.shuffle(value, range(half, 2 * half))
            value = combine(*halves)
        totals.append(f.variable(combine(value.lane(0), value.lane(1))))
    for index in f.range(length * parts, count):
        write_element(index, totals)
    for position, total in enumerate(totals):
        result = (total != 0).to("uitofp", "double") if position in anys else total
        f.store(results + 8 * position, result)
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
