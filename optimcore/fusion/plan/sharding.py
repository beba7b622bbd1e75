"""Narrow a traced step to the elements that one process holds.

The step is traced at its true shapes, so the rule cannot tell. Elementwise work then runs on a
flat part of each tensor, and the processes exchange the results of their reductions.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from optimcore.arrays import control
from optimcore.arrays.bits import BLOCK_SIZE
from optimcore.fusion.plan.passes import Output
from optimcore.fusion.plan.planner import Trace
from optimcore.fusion.trace import calls
from optimcore.fusion.trace.dtypes import BOOL, FLOAT, INT
from optimcore.fusion.trace.graph import IN_MEMORY, REDUCTIONS, Graph, Node, Untraceable, ancestors

Exchange = Callable[[NDArray[np.float64]], NDArray[np.float64]]
"""Takes a vector from each process, and gives all of them, as rows."""


class Part(NamedTuple):
    """The elements of a parameter, in C order, that this process updates."""

    owner: int
    start: int
    stop: int

    @property
    def shape(self) -> tuple[int]:
        """The shape of an array that holds them."""
        return (self.stop - self.start,)

    def of(self, array: Any) -> Any:
        """Return them from an array of the parameter's shape."""
        return array.reshape(-1)[self.start : self.stop]

    def blocks(self) -> "Part":
        """Return its blocks' part of a vector with one value a block. It must hold whole ones."""
        return Part(self.owner, -(-self.start // BLOCK_SIZE), -(-self.stop // BLOCK_SIZE))

    def elements(self, shape: tuple[int, ...] | None) -> "Part":
        """The inverse of `blocks`, for an array of this shape."""
        size = math.prod(shape or ())
        return Part(self.owner, *(min(x * BLOCK_SIZE, size) for x in (self.start, self.stop)))


class NeedsWhole(Untraceable):
    """The step does something that no part of a tensor is enough for."""


class GuessingGraph(Graph):
    """Has no whole tensors to reduce, so it guesses. A wrong guess fails its guard, like any."""

    has_lines = False

    def evaluate(self, target: Node) -> Any:
        """As `Graph.evaluate`, with 1 for every reduction."""
        for node in ancestors([target], lambda n: n in self._values or n.op in REDUCTIONS):
            if node.op in REDUCTIONS:
                self._values[node] = 1.0
        return super().evaluate(target)


@dataclass(eq=False)
class _Combine:
    """A call that turns this process's reductions into those of the whole tensors."""

    exchange: Exchange
    operations: NDArray[np.str_]
    held: list[int]
    name = "exchange"
    has_effects = False

    def __post_init__(self) -> None:
        self._vector = np.array([REDUCTIONS[operation] for operation in self.operations])

    def run(self, values: list[Any], journal: Any = None) -> list[Any]:
        self._vector[self.held] = values[1:]
        rows = self.exchange(self._vector)
        extremes = np.where(self.operations == "max", rows.max(axis=0), rows.min(axis=0))
        return [True, *np.where(self.operations == "sum", rows.sum(axis=0), extremes).tolist()]


def narrow(trace: Trace, parts: dict[Node, Part], exchange: Exchange) -> Trace:
    """Return the step for inputs of which only `parts` are here. The other inputs are whole."""
    return _Narrowing(trace, parts, exchange).result()


class _Narrowing:
    def __init__(self, trace: Trace, parts: dict[Node, Part], exchange: Exchange) -> None:
        self.trace, self.parts, self.exchange = trace, dict(parts), exchange
        self.graph = Graph(tuple(trace.graph.outcomes), trace.graph.lowerings)
        self.graph.check_at = trace.graph.check_at
        self.graph.requirements = trace.graph.requirements
        self.made: dict[tuple[Node, Part | None], Node] = {}

    def result(self) -> Trace:
        trace, parts = self.trace, self.parts
        exchanges = []
        for reductions, others in self._stages():
            if reductions:
                exchanges.append(self._exchange(reductions))
            for node in others:
                local = self._local(node, None)
                if node.op == "result" and node.args[0].detail.function is control.call:
                    exchanges.append(self._keep_alive(local))
        self.graph.guards = [self._local(guard, None) for guard in trace.graph.guards] + exchanges
        stores = []
        for target, value in trace.stores:
            part = parts.get(target)
            if parts.get(value, part) != part:
                raise NeedsWhole(
                    "it keeps a tensor's values in state that is not that tensor's own"
                )
            if part is None or part.shape != (0,):
                stores.append(Output(self._local(target, part), self._local(value, part)))
        inputs = {}
        for node, buffer in trace.inputs.items():
            local = self._local(node, parts.get(node))
            inputs[local] = buffer._replace(shape=local.shape or ())
        return Trace(self.graph, inputs, trace.registers, stores)

    def _stages(self) -> list[tuple[list[Node], list[Node]]]:
        """Find each array's part, and sort the scalars by the number of exchanges they wait for."""
        trace, parts = self.trace, self.parts
        stages: dict[int, tuple[list[Node], list[Node]]] = defaultdict(lambda: ([], []))
        stage_of: dict[Node, int] = {}
        last_guard = 0
        for node in ancestors([*trace.graph.guards, *(value for _, value in trace.stores)]):
            stage = max([stage_of[arg] for arg in node.args], default=0)
            if node.op in ("call", "guard"):
                stage = max(stage, last_guard)
                last_guard = stage if node.op == "guard" else last_guard
            found = {parts[arg] for arg in node.args if arg in parts}
            if found and node.op == "call" and not self._is_elementwise(node):
                raise NeedsWhole(f"it needs whole tensors, for {node.detail.name}")
            if len(found) > 1:
                raise NeedsWhole("it combines the elements of different parameters")
            if found and node.op in REDUCTIONS:
                stage += 1
                stages[stage][0].append(node)
            elif found and node.op == "block_max":
                parts[node] = found.pop().blocks()
            elif found and node.op == "spread":
                parts[node] = found.pop().elements(node.shape)
            elif found:
                parts[node] = found.pop()
            elif node.shape is None:
                stages[stage][1].append(node)
            stage_of[node] = stage
        return [stages[stage] for stage in sorted(stages)]

    def _is_elementwise(self, call: Node) -> bool:
        shapes = {arg.shape for arg in call.args if arg.shape or arg in self.parts}
        return call.detail.is_elementwise and len(shapes) == 1

    def _exchange(self, reductions: list[Node]) -> Node:
        """Add one call for all of `reductions`, and return a guard on its having been made.

        The guard never fails. It keeps the call, and keeps it in its turn, in a process that
        gives it nothing and needs nothing from it, while the others wait.
        """
        graph, held, given = self.graph, [], [self.graph.constant(0)]
        for position, node in enumerate(reductions):
            part = self.parts[node.args[0]]
            if part.shape != (0,):
                held.append(position)
                operand = self._local(node.args[0], part)
                given.append(graph.node(node.op, (operand,), None, FLOAT, node.place, node.detail))
        combine = _Combine(self.exchange, np.array([node.op for node in reductions]), held)
        call = graph.node("call", tuple(given), None, BOOL, None, combine)
        for position, node in enumerate(reductions, 1):
            self.made[node, None] = graph.node("result", (call,), None, FLOAT, None, position)
        done = graph.node("result", (call,), None, BOOL, None, 0)
        return graph.node("guard", (done,), None, BOOL, None)

    def _keep_alive(self, result: Node) -> Node:
        """Return a guard that never fails, so that every process calls a schedule in its turn."""
        graph = self.graph
        truth = graph.node("astype", (result,), None, BOOL, None)
        always = graph.node("logical_or", (truth, graph.constant(True)), None, BOOL, None)
        return graph.node("guard", (always,), None, BOOL, None)

    def _local(self, node: Node, part: Part | None) -> Node:
        """Return `node` in the new graph: that part of it, or for `None` all of it."""
        part = self.parts.get(node) if node.shape is None else part
        if (node, part) not in self.made:
            self.made[node, part] = self._make(node, part)
        return self.made[node, part]

    def _make(self, node: Node, part: Part | None) -> Node:
        graph = self.graph
        if part is not None and node.op in IN_MEMORY and node not in self.parts:
            # This array is replicated on every rank (a mask, or random noise).
            cut = calls.Call.of(part.of)
            call = graph.node("call", (self._local(node, None),), None, BOOL, None, cut)
            return graph.node("result", (call,), part.shape, node.dtype, node.place, 0)
        if part is not None and node.op == "index":
            own = graph.node("index", (), part.shape, INT, node.place, node.detail)
            start = graph.node("astype", (graph.constant(part.start),), None, INT, node.place)
            whole = graph.node("add", (own, start), part.shape, INT, node.place)
            return graph.node("astype", (whole,), part.shape, node.dtype, node.place)
        if node.op == "constant":
            return graph.constant(self.trace.graph.evaluate(node))
        if part is not None and node.op in ("block_max", "spread"):
            (arg,) = node.args
            of_arg = part.blocks() if node.op == "spread" else part.elements(arg.shape)
            operand = self._local(arg, of_arg)
            return graph.node(node.op, (operand,), part.shape, node.dtype, node.place)
        # Beside the tensors of a call, a 0-d array is a number.
        is_call = node.op == "call"
        args = tuple(
            [
                self._local(
                    arg, None if is_call and arg.shape == () and arg not in self.parts else part
                )
                for arg in node.args
            ]
        )
        shape = node.shape if part is None or is_call else part.shape
        # Later exchanges must wait for a check as for any guard, on every process alike.
        detail = None if node.op == "guard" else node.detail
        local = graph.node(node.op, args, shape, node.dtype, node.place, detail)
        return (
            graph.known(local, self.trace.graph.evaluate(node)) if node.op == "captured" else local
        )
