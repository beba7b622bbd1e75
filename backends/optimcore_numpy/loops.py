"""A kernel's loops over one task: by vectors, within each line or block if it has spans."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from optimcore.arrays import BLOCK_SIZE
from optimcore.fusion import BLOCK, INNER, OUTER, Kernel
from optimcore_numpy import blocks, expressions, squares, tables
from optimcore_numpy.blocks import Stage
from optimcore_numpy.expressions import (
    OPERATIONS,
    SIZES,
    TYPES,
    convert,
    evaluate,
    load_element,
    store_element,
)
from optimcore_numpy.ir import Function, Value, Variable, vector
from optimcore_numpy.jit import Target

_BYTES_AHEAD, _LINES_AHEAD = 512, 2048
"""How far a kernel prefetches: further with spans, since it then has one part at a time."""
_STREAMS_IN_FLIGHT = 4
_STRIP = 2 * BLOCK_SIZE
"""A stage takes this many elements in turn, so that the next need not wait for a maximum."""

REDUCTIONS = {
    "sum": (0.0, OPERATIONS["add"]),
    "max": (-math.inf, OPERATIONS["maximum"]),
    "min": (math.inf, OPERATIONS["minimum"]),
}
"""Where each starts, and how it takes in a value."""


def load_scalars(f: Function, kernel: Kernel, target: Target, addresses: Value) -> dict[int, Value]:
    """Return the value of each `scalar` operation, by its position."""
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
    operations = kernel.operations
    rounded: set[int] = set()
    for position, operation in reversed(list(enumerate(operations))):
        if position in rounded or operation.name == "floor" or "int" in operation.dtype:
            rounded.update(operation.inputs)
    divisions = {i: x.args[1] for i, x in enumerate(operations) if x.name == "divide"}
    pays = len(divisions) + sum(x.name == "sqrt" for x in operations) > 2
    divisors = set(divisions.values()) - {divisions[i] for i in rounded & divisions.keys()}
    reciprocals, in_range = {}, f.constant(True, "i1")
    for position in sorted(divisors & scalars.keys()) if pays else ():
        size = OPERATIONS["abs"](scalars[position])
        reciprocals[position] = size.like(1.0) / scalars[position]
        in_range &= (size > 2.0**-100) & (size < 2.0**100)
    return reciprocals, in_range


def _limits(kernel: Kernel, scalars: dict[int, Value]) -> list[int]:
    """Return the scalars that clip. Unless one is NaN, that takes one instruction and not three."""
    firsts = {args[0] for name, _, args in kernel.operations if name in expressions.EXTREMES}
    return sorted(x for x in firsts & scalars.keys() if scalars[x].is_float)


def _smaller(x: Value, y: Value | int) -> Value:
    return (x < y).choose(x, y)


class _Reduction(NamedTuple):
    kind: str
    start: float
    combine: Callable[[Value, Value], Value]
    position: int


class Loop:
    """Writes a kernel's loops over a task, and over each of its lines or blocks if it has spans."""

    def __init__(self, f: Function, target: Target, kernel: Kernel) -> None:
        self.f, self.target, self.kernel = f, target, kernel
        task = tables.Task(f.args[1])
        self.start, self.count, self.results = task.start, task.count, task.results
        row = tables.Row(task.row)
        self.inner = row.inner
        self.bases = [f.load(f.args[0] + 8 * stream) for stream in range(len(kernel.streams))]
        self.spans = kernel.spans or ("",) * len(kernel.streams)
        self.loads = {i: x.args[0] for i, x in enumerate(kernel.operations) if x.name == "load"}
        # By position, the values that all elements of the present loop share.
        self.uniform = load_scalars(f, kernel, target, row.scalars)
        self.reciprocals, self.in_range = _reciprocals(f, kernel, self.uniform)
        self.limits = _limits(kernel, self.uniform)
        for position in self.limits:
            self.in_range &= self.uniform[position] == self.uniform[position]
        # An `any` gathers bits in integer lanes, which keeps up with memory as doubles do not.
        anys = kernel.anys
        self.reductions = [
            _Reduction("i32", 0, operator.or_, anys[nth])
            if nth in anys
            else _Reduction("double", *REDUCTIONS[name], position)
            for nth, (name, position) in enumerate(kernel.reductions)
        ]
        self.columns: list[tuple[str, int, Value]] = []
        self.spills: dict[int, Value] = {}

    def write(self) -> None:
        """Write the function's body."""
        f, kernel = self.f, self.kernel
        if kernel.spans:
            totals = [f.variable(f.constant(x.start, x.kind)) for x in self.reductions]
            (self._by_blocks if kernel.in_blocks else self._by_lines)(totals)
        else:
            # One stream, and one chain of sums, leave the core waiting. A kernel that only reads
            # few arrays therefore goes through several parts of them at once.
            parts = 1 if kernel.stores else _STREAMS_IN_FLIGHT // max(len(self.bases), 1)
            stage, first = blocks.whole(kernel), f.constant(0)
            totals = self._stretch(stage, self.reductions, first, self.count, max(parts, 1))
        for nth, total in enumerate(totals):
            result = total if total.is_float else (total != 0).to("uitofp", "double")
            f.store(self.results + 8 * nth, result)

    def _address(self, stream: int, element: Value) -> Value:
        return self.bases[stream] + element * SIZES[self.kernel.streams[stream]]

    def _load(self, stream: int, element: Value, lanes: int = 1) -> Value:
        return load_element(self._address(stream, element), self.kernel.streams[stream], lanes)

    def _load_uniform(self, span: str, element: Value) -> None:
        for position, stream in self.loads.items():
            if self.spans[stream] == span:
                self.uniform[position] = self._load(stream, element)

    def _by_lines(self, totals: list[Variable]) -> None:
        f, kernel = self.f, self.kernel
        reductions, line_results = [*self.reductions], []
        for name, position, stream in kernel.axis_reductions:
            if self.spans[stream] == OUTER:
                reductions.append(_Reduction("double", *REDUCTIONS[name], position))
                line_results.append(stream)
            else:
                partials = self.results + 8 * len(totals) + self.inner * (8 * len(self.columns))
                self.columns.append((name, position, partials))
                for column in f.range(0, self.inner):
                    f.store(partials + column * 8, f.constant(REDUCTIONS[name][0], "double"))
        line = f.variable(self.start // self.inner)
        for first in f.range(0, self.count, self.inner):
            self._load_uniform(OUTER, line)
            of_line = self._stretch(blocks.whole(kernel), reductions, first, self.inner)
            self._accumulate(totals, of_line)
            for stream, own in zip(line_results, of_line[len(totals) :], strict=True):
                f.store(self._address(stream, line), own)
            line.set(line + 1)

    def _by_blocks(self, totals: list[Variable]) -> None:
        f, kernel, stages = self.f, self.kernel, blocks.stages(self.kernel)
        self.spills = {x: f.stack(_STRIP) for stage in stages for x in stage.spilled}
        maxima = {x: f.stack(_STRIP // BLOCK_SIZE) for stage in stages for x in stage.maxima}
        scalars = self.uniform
        for strip in f.range(0, self.count, _STRIP):
            end = _smaller(strip + _STRIP, self.count)
            for nth, stage in enumerate(stages):
                for first in f.range(strip, end, BLOCK_SIZE):
                    block, slot = (self.start + first) // BLOCK_SIZE, (first - strip) // BLOCK_SIZE
                    self.uniform = dict(scalars)
                    self._load_uniform(BLOCK, block)
                    for position in (x for earlier in stages[:nth] for x in earlier.maxima):
                        self.uniform[position] = f.load(maxima[position] + slot * 4, "i32")
                    ready = (x for known in stages[: nth + 1] for x in known.uniform)
                    evaluate(f, self.target, kernel, ready, self.uniform)

                    reductions = [
                        _Reduction("i32", -(2**31), OPERATIONS["maximum"], *operation.args)
                        for operation in map(kernel.operations.__getitem__, stage.maxima)
                    ]
                    count = _smaller(end - first, BLOCK_SIZE)
                    found = self._stretch(stage, reductions or self.reductions, first, count)
                    for position, own in zip(stage.maxima, found, strict=False):
                        f.store(maxima[position] + slot * 4, own)
                    if stage is stages[-1]:
                        self._accumulate(totals, found)
                        for stream, position in kernel.stores:
                            if self.spans[stream] == BLOCK:
                                store_element(self._address(stream, block), self.uniform[position])

    def _accumulate(self, totals: list[Variable], found: list[Variable]) -> None:
        for total, own, reduction in zip(totals, found, self.reductions, strict=False):
            total.set(reduction.combine(total.get(), own.get()))

    def _lanes(self, stage: Stage) -> int:
        """Take 16 elements at once where they are narrowed, which costs less for two vectors."""
        kernel, lanes = self.kernel, self.target.vector_bytes // 4
        narrows = any(SIZES[kernel.streams[stream]] < 4 for stream, _ in stage.stores)
        is_long = kernel.in_blocks or not (kernel.spans or kernel.listed)
        return min(2 * lanes, 16) if narrows and is_long else lanes

    def _stretch(
        self, stage: Stage, reductions: list[_Reduction], first: Value, count: Value, parts: int = 1
    ) -> list[Variable]:
        """Go through `count` elements, by vectors and then one by one. Return their reductions."""
        f, lanes = self.f, self._lanes(stage)
        length = self.in_range.choose(count // (parts * lanes) * lanes, 0)
        by_part = [
            [f.variable(f.constant(x.start, vector(x.kind, lanes))) for x in reductions]
            for _ in range(parts)
        ]
        write_vector = self._body(stage, reductions, first, lanes, counts=parts == 1)
        write_element = self._body(stage, reductions, first, 1, counts=False)
        at_hand = {*stage.varying, *stage.reloaded} if stage.stores and parts == 1 else ()
        if roots := {nth: x for nth, x in self.kernel.squares.items() if x in at_hand}:
            for start in f.range(0, length, squares.STRIP):
                end = _smaller(start + squares.STRIP, length)
                sums = {
                    nth: squares.StripSum(f, lanes, start, self._home(x, first + start))
                    for nth, x in roots.items()
                }
                others = [None if nth in sums else x for nth, x in enumerate(by_part[0])]
                for index in f.range(start, end, lanes):
                    values = write_vector(index, others)
                    for nth, strip in sums.items():
                        strip.take(index, values[roots[nth]])
                for nth, strip in sums.items():
                    strip.add_to(by_part[0][nth], end)
        else:
            for index in f.range(0, length, lanes):
                for part, partials in enumerate(by_part):
                    write_vector(index + length * part, partials)
        totals = []
        for nth, (_, _, combine, _) in enumerate(reductions):
            value = functools.reduce(combine, [partials[nth].get() for partials in by_part])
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

    def _home(self, position: int, element: Value) -> Value | None:
        """Return the address of an operation's value once the stores are made, if it has one."""
        held = {x: stream for x, stream in self.loads.items() if stream not in self.kernel.stored}
        stream = (held | {x: stream for stream, x in self.kernel.stores}).get(position)
        return None if stream is None or self.spans[stream] else self._address(stream, element)

    def _broadcast(self, stream: int, element: Value, lanes: int) -> Value:
        """Load from a stream whose span cuts across the loop: lines in blocks, or the reverse."""
        f, span = self.f, self.spans[stream]
        period = f.constant(BLOCK_SIZE) if span == BLOCK else self.inner

        def one(at: Value) -> Value:
            return self._load(stream, at % period if span == INNER else at // period)

        at = self.start + element
        if lanes == 1:
            return one(at)
        value = f.variable(f.pack([one(at)] * lanes))
        crosses = at % period + lanes > period
        with f.when(crosses):
            value.set(f.pack([one(at + lane) for lane in range(lanes)]))
        if span == INNER:
            with f.when(~crosses):
                value.set(self._load(stream, at % period, lanes))
        return value.get()

    def _body(
        self, stage: Stage, reductions: list[_Reduction], first: Value, lanes: int, counts: bool
    ) -> Callable[[Value, Sequence[Variable | None]], dict[int, Value]]:
        f, kernel, spans = self.f, self.kernel, self.spans
        spread = {position: f.pack([x] * lanes) for position, x in self.uniform.items()}
        inverses = {position: f.pack([x] * lanes) for position, x in self.reciprocals.items()}

        def divide(x: Value, y: Value, divisor: int) -> Value:
            if divisor not in inverses:
                return x / y
            product = x * inverses[divisor]
            return product if lanes > 1 else self.in_range.choose(product, x / y)

        def load(stream: int, column: Value) -> Value:
            if spans[stream] == INNER and not kernel.in_blocks:
                return self._load(stream, column, lanes)
            if spans[stream]:
                return self._broadcast(stream, first + column, lanes)
            # The processor's own prefetch stops at each page's end.
            if lanes > 1 and all(kernel.listed[stream : stream + 1]):
                ahead = _LINES_AHEAD if kernel.spans else _BYTES_AHEAD
                f.prefetch(self._address(stream, first + column) + ahead)
            return self._load(stream, first + column, lanes)

        def spill(position: int, column: Value) -> Value:
            size = SIZES[kernel.operations[position].dtype]
            return self.spills[position] + (first % _STRIP + column) * size

        def indices(kind: str, offset: Value) -> Value:
            own = self.start + offset
            own = own if kind == own.type else own.to("trunc", kind)
            return f.pack([own] * lanes) + f.pack([f.constant(i, kind) for i in range(lanes)])

        # Counting along is cheaper than making a vector of each column's number.
        kinds = {TYPES[x.dtype] for x in kernel.operations if x.name == "index" and counts}
        counters = {kind: f.variable(indices(kind, first)) for kind in sorted(kinds)}

        def write(column: Value, totals: Sequence[Variable | None]) -> dict[int, Value]:
            element, values = first + column, dict(spread)
            for position in stage.reloaded:
                dtype = kernel.operations[position].dtype
                values[position] = load_element(spill(position, column), dtype, lanes)
            for position in stage.varying:
                if position in self.loads and position not in values:
                    values[position] = load(self.loads[position], column)

            def index(kind: str) -> Value:
                return counters[kind].get() if counts else indices(kind, element)

            limits = self.limits if lanes > 1 else ()
            evaluate(f, self.target, kernel, stage.varying, values, lanes, divide, index, limits)
            for counter in counters.values():
                counter.set(counter + lanes)
            for position in stage.spilled:
                store_element(spill(position, column), values[position])
            for stream, position in stage.stores:
                store_element(self._address(stream, element), values[position])
            for total, (kind, _, combine, position) in zip(totals, reductions, strict=True):
                if total is not None:
                    value = values[position]
                    value = value.to("sext", kind) if value.element == "i1" else value
                    total.set(combine(total.get(), value))
            for name, position, partials in self.columns:
                at, value = partials + column * 8, values[position]
                f.store(at, REDUCTIONS[name][1](f.load(at, value.type), value))
            return values

        return write
