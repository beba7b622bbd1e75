"""A kernel as a loop: over contiguous elements, or over the lines of a scalar batch."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from optimcore.fusion import INNER, OUTER, Kernel
from optimcore_numpy import expressions, tables
from optimcore_numpy.expressions import OPERATIONS, SIZES, convert, evaluate, load_element
from optimcore_numpy.ir import Function, Module, Value, Variable, vector
from optimcore_numpy.jit import Target

_BYTES_AHEAD, _LINES_AHEAD = 512, 2048
"""How far a kernel prefetches: further with spans, since it then has one part at a time."""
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


class _Loop:
    """Writes a kernel's loops over a task, and over each of its lines if the kernel has spans."""

    def __init__(self, f: Function, target: Target, kernel: Kernel) -> None:
        self.f, self.target, self.kernel = f, target, kernel
        self.task = tables.Task(f.args[1])
        self.start, self.results, row = (
            self.task.start,
            self.task.results,
            tables.Row(self.task.row),
        )
        self.inner = row.inner
        self.bases = [f.load(f.args[0] + 8 * stream) for stream in range(len(kernel.streams))]
        self.spans = kernel.spans or ("",) * len(kernel.streams)
        self.scalars = _scalars(f, kernel, target, row.scalars)
        self.reciprocals, self.in_range = _reciprocals(f, kernel, self.scalars)
        self.lanes = target.vector_bytes // 4
        # An `any` gathers bits in integer lanes, which keeps up with memory as doubles do not.
        anys = kernel.anys
        self.reductions: list[tuple[Any, ...]] = [
            ("i32", 0, operator.or_, anys[nth]) if nth in anys else ("double", *REDUCTIONS[name], x)
            for nth, (name, x) in enumerate(kernel.reductions)
        ]
        self.line_results: list[int] = []
        self.columns: list[tuple[str, int, Value]] = []
        for name, position, stream in kernel.axis_reductions:
            if self.spans[stream] == OUTER:
                self.reductions.append(("double", *REDUCTIONS[name], position))
                self.line_results.append(stream)
            else:
                offset = 8 * len(kernel.reductions) + self.inner * (8 * len(self.columns))
                self.columns.append((name, position, self.results + offset))

    def write(self) -> None:
        f, count, whole = self.f, self.task.count, len(self.kernel.reductions)
        if not self.kernel.spans:
            # One stream, and one chain of sums, leave the core waiting. A kernel that only reads
            # few arrays therefore goes through several parts of them at once.
            parts = 1 if self.kernel.stores else _STREAMS_IN_FLIGHT // max(len(self.bases), 1)
            totals = self._stretch(f.constant(0), count, max(parts, 1))
        else:
            for name, _, partials in self.columns:
                for column in f.range(0, self.inner):
                    f.store(partials + column * 8, f.constant(REDUCTIONS[name][0], "double"))
            totals = [f.variable(f.constant(x[1], x[0])) for x in self.reductions[:whole]]
            line = f.variable(self.start // self.inner)
            for first in f.range(0, count, self.inner):
                self.line = line.get()
                of_line = self._stretch(first, self.inner, 1)
                for total, own, reduction in zip(totals, of_line, self.reductions, strict=False):
                    total.set(reduction[2](total.get(), own.get()))
                for stream, own in zip(self.line_results, of_line[whole:], strict=True):
                    f.store(self.bases[stream] + self.line * 8, own)
                line.set(line + 1)
        for nth, total in enumerate(totals):
            result = total if total.is_float else (total != 0).to("uitofp", "double")
            f.store(self.results + 8 * nth, result)

    def _stretch(self, first: Value, count: Value, parts: int) -> list[Variable]:
        """Go through `count` elements, by vectors and then one by one. Return their reductions."""
        f, lanes = self.f, self.lanes
        length = self.in_range.choose(count // (parts * lanes) * lanes, 0)
        by_part = [
            [
                f.variable(f.constant(start, vector(kind, lanes)))
                for kind, start, *_ in self.reductions
            ]
            for _ in range(parts)
        ]
        write_vector, write_element = self._body(first, lanes), self._body(first, 1)
        for index in f.range(0, length, lanes):
            for part, partials in enumerate(by_part):
                write_vector(index + length * part, partials)
        totals = []
        for position, (_, _, combine, _) in enumerate(self.reductions):
            value = functools.reduce(combine, [partials[position].get() for partials in by_part])
            while value.lanes > 2:
                half = value.lanes // 2
                halves = (
                    value.shuffle(value, range(half)),
                    value.shuffle(value, range(half, 2 * half)),
                )
                value = combine(*halves)
            totals.append(f.variable(combine(value.lane(0), value.lane(1))))
        for index in f.range(length * parts, count):
            write_element(index, totals)
        return totals

    def _body(self, first: Value, lanes: int) -> Callable[[Value, list[Variable]], None]:
        f, kernel, spans = self.f, self.kernel, self.spans
        spread = {position: f.pack([x] * lanes) for position, x in self.scalars.items()}
        inverses = {position: f.pack([x] * lanes) for position, x in self.reciprocals.items()}

        def address(stream: int, element: Value) -> Value:
            return self.bases[stream] + element * SIZES[kernel.streams[stream]]

        of_line = {
            s: f.pack([load_element(address(s, self.line), kernel.streams[s], 1)] * lanes)
            for s in kernel.loaded
            if spans[s] == OUTER
        }

        def divide(x: Value, y: Value, divisor: int) -> Value:
            if divisor not in inverses:
                return x / y
            product = x * inverses[divisor]
            return product if lanes > 1 else self.in_range.choose(product, x / y)

        def write(column: Value, totals: list[Variable]) -> None:
            element, loaded = first + column, dict(of_line)
            for stream in (s for s in kernel.loaded if s not in of_line):
                at = address(stream, column if spans[stream] == INNER else element)
                loaded[stream] = load_element(at, kernel.streams[stream], lanes)
                # The processor's own prefetch stops at each page's end.
                if lanes > 1 and not spans[stream] and all(kernel.listed[stream : stream + 1]):
                    f.prefetch(at + (_LINES_AHEAD if kernel.spans else _BYTES_AHEAD))

            def index(kind: str) -> Value:
                own = self.start + element
                own = own if kind == own.type else own.to("trunc", kind)
                return f.pack([own] * lanes) + f.pack([f.constant(i, kind) for i in range(lanes)])

            values = evaluate(kernel, self.target, loaded.__getitem__, spread, divide, index)
            for stream, position in kernel.stores:
                expressions.store_element(address(stream, element), values[position])
            for total, (kind, _, combine, position) in zip(totals, self.reductions, strict=True):
                value = values[position].to("sext", kind) if kind == "i32" else values[position]
                total.set(combine(total.get(), value))
            for name, position, partials in self.columns:
                at, value = partials + column * 8, values[position]
                f.store(at, REDUCTIONS[name][1](f.load(at, value.type), value))

        return write


def write_array_kernel(module: Module, target: Target, kernel: Kernel) -> Function:
    """`kernel(streams, task)`: the first is an array of addresses."""
    f = module.function(f"kernel{len(module.functions)}", 2)
    _Loop(f, target, kernel).write()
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
        result, words = f.variable(fold.result), f.variable(1)
        with f.when(fold.length != 0):
            result.set(tables.View(fold.result).address)
            words.set(fold.length)
        for offset in f.range(0, words * 8, 8):
            total = f.variable(f.constant(start, "double"))
            for partial in f.range(fold.first, fold.end, fold.stride):
                total.set(combine(total.get(), f.load(partial + offset, "double")))
            f.store(result + offset, total)
    return f


def write_guards(module: Module, target: Target) -> Function:
    """A command whose table has a register's address and number on each line."""
    f = module.function("guards", 1)
    command = tables.Command(f.args[0])
    for line in f.range(command.table, command.table + command.count * 16, 16):
        with f.when(f.load(f.load(line), "double") == 0.0):
            f.leave(f.load(line + 8))
    return f
