"""Sum squares in float32, a strip at a time. Widening each element would double a step's time."""

import math

from optimcore_numpy.ir import Function, Value, Variable, vector

STRIP = 512
_LEAST = 2.0**-80
"""Beside a sum of this size, the squares that underflowed are negligible."""


class StripSum:
    """One strip's sum. If float32 has no range for it, the elements are read again and widened.

    `home` is where they will lie after the strip. Without one, they are kept on the stack.
    """

    def __init__(self, f: Function, lanes: int, start: Value, home: Value | None) -> None:
        self.f, self.start, self.has_home = f, start, home is not None
        self.kept = f.stack(STRIP // 2) if home is None else home
        self.total = f.variable(f.constant(0.0, vector("float", lanes)))

    def take(self, column: Value, x: Value) -> None:
        """Add the squares of the vector at `column`."""
        if not self.has_home:
            self.f.store(self.kept + (column - self.start) * 4, x)
        name = f"llvm.fmuladd.v{x.lanes}f32"
        self.total.set(self.f.call(name, x, x, self.total.get(), returns=x.type))

    def add_to(self, partials: Variable, end: Value) -> None:
        """Finish the strip, whose last column comes before `end`."""
        f, total = self.f, self.total.get()

        def in_lanes(which: str, flags: Value) -> Value:
            return f.call(f"llvm.vector.reduce.{which}.v{total.lanes}i1", flags, returns="i1")

        in_range = in_lanes("and", total < math.inf) & in_lanes("or", total > _LEAST)
        with f.when(in_range):
            partials.set(partials + total.to("fpext", "double"))
        with f.when(~in_range):
            for at in f.range(self.kept, self.kept + (end - self.start) * 4, 4 * total.lanes):
                wide = f.load(at, total.type).to("fpext", "double")
                partials.set(partials + wide * wide)
