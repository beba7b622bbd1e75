"""Make a plan's calls to Python, between its segments."""

from typing import Any

from optimcore.arrays.memory import HOST
from optimcore.fusion.plan.calls import Calls, PythonCall
from optimcore.fusion.plan.planner import Plan
from optimcore.fusion.trace import tracing
from optimcore.fusion.trace.dtypes import NUMBER_DTYPES, NUMBER_TYPES
from optimcore.fusion.trace.graph import Node, Untraceable, fits_register
from optimcore.fusion.trace.journal import Journal

Values = dict[Node | tuple[Node, ...], Any]
"""The temporary arrays of a step, and the stacks that some of them are slices of."""


class Caller:
    """Gives the calls of one plan their arguments, and takes their results."""

    def __init__(self, plan: Plan) -> None:
        self._register_of, self._registers = plan.register_of, plan.programs[HOST].registers
        batches = (x for x in plan.decide if isinstance(x, Calls) and len(x.members) > 1)
        self._columns = {column for batch in batches for column in batch.columns}
        # Kernels write these straight into their stack, so that no batch has to copy them.
        self._stacks: dict[Node, tuple[Node, ...]] = {}
        for column in sorted(self._columns, key=lambda column: [x.index for x in column]):
            free = {x for x in column if x in plan.written and x not in self._stacks}
            if len(free) == len(column):
                self._stacks.update(dict.fromkeys(column, column))
        self._zeros: dict[Node, Any] = {}

    def allocate(self, node: Node, values: Values) -> None:
        """Make room for a temporary that a kernel writes."""
        place, shape = node.place or HOST, node.shape or ()
        if (column := self._stacks.get(node)) is None:
            values[node] = place.empty(shape, node.dtype)
        else:
            values[column] = stack = place.empty((len(column), *shape), node.dtype)
            values.update(zip(column, stack, strict=True))

    def run(self, step: Calls, values: Values, inputs: list[Any], journal: Journal | None) -> None:
        """Make the call for the members whose conditions hold. The others' results are zeros."""
        live = []
        for member in step.members:
            for node, wanted in member.conditions:
                if bool(self._registers[self._register_of[node]]) != wanted:
                    values.update(
                        {x: self._absent(x) for x in member.results if x.shape is not None}
                    )
                    break
            else:
                live.append(member)
        if not live:
            return
        first = live[0].node
        place = next((arg.place for arg in first.args if arg.place), HOST)
        with place.activated():
            if len(live) == 1:
                args = [self._value(arg, values, inputs) for arg in first.args]
                self._take(live[0], first.detail.run(args, journal), values)
                return
            stacks = first.detail.run([self._stack(x, values, inputs) for x in Calls(live).columns])
        for nth, member in enumerate(live):
            self._take(member, [stack[nth, ...] for stack in stacks], values)
        for column in zip(*(member.results for member in live), strict=False):
            if column in self._columns and len({node.detail for node in column}) == 1:
                values[column] = stacks[column[0].detail]

    def _absent(self, node: Node) -> Any:
        if node not in self._zeros:
            self._zeros[node] = tracing.absent(node)
        return self._zeros[node]

    def _value(self, node: Node, values: Values, inputs: list[Any]) -> Any:
        if node.shape is None:
            return NUMBER_TYPES[node.dtype](self._registers[self._register_of[node]])
        if node.op != "buffer":
            return values[node]
        array = inputs[node.detail]
        return tracing.absent(node) if array is None else array

    def _stack(self, column: tuple[Node, ...], values: Values, inputs: list[Any]) -> Any:
        if not column[0].shape:  # All members have the same.
            return self._value(column[0], values, inputs)
        if column not in values:
            arrays = [self._value(node, values, inputs) for node in column]
            stack = (column[0].place or HOST).xp.stack(arrays)
            if column not in self._columns:
                return stack
            values[column] = stack
        return values[column]

    def _take(self, call: PythonCall, results: list[Any], values: Values) -> None:
        for node in call.results:
            result = results[node.detail]
            if node.shape is not None:
                if getattr(result, "shape", None) != node.shape or result.dtype != node.dtype:
                    raise Untraceable("a call gave an array of another shape or dtype than before")
                values[node] = result
            elif NUMBER_DTYPES.get(type(result)) is node.dtype and fits_register(result):
                self._registers[self._register_of[node]] = result
            else:
                raise Untraceable(f"a call gave {result!r}, which is not the kind it gave before")
