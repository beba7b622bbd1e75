"""Trace one parameter of each kind, where a step treats all of a kind alike and each alone."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from optimcore.arrays.context import setting
from optimcore.arrays.randomness import position_watcher
from optimcore.fusion.plan.planner import Plan, make_plan
from optimcore.fusion.plan.repeats import FOLD, Expansion, Indices, copies_of
from optimcore.fusion.protocol import Buffer
from optimcore.fusion.trace import tracing
from optimcore.fusion.trace.graph import SHARED, Graph, Node, ancestors, current_graph
from optimcore.fusion.trace.tracer import Tracer


class Kinds(NamedTuple):
    """The parameters of a step, by kind.

    Attributes:
        members: The positions of each kind's parameters, by that of the first, its representative.
        function: As the step's own, but given only what is shared or a representative's.
    """

    members: dict[int, Indices]
    function: tracing.Function


class RepeatingGraph(Graph):
    """A graph in which a parameter stands for its kind. It refuses what could not be repeated."""

    def __init__(self, outcomes: tuple[bool, ...], lowerings: dict[str, Any]) -> None:
        super().__init__(outcomes, lowerings)
        self._guesses: dict[Node, Node] = {}

    def node(self, op: str, *description: Any) -> Node:
        """As `Graph.node`."""
        if op in ("call", "captured"):
            self.refuse("each parameter might get another value from Python")
        return super().node(op, *description)

    def decide(self, predicate: Node) -> bool:
        """As `Graph.decide`."""
        if predicate.owner != SHARED:
            self.refuse("a branch is one parameter's own")
        return super().decide(predicate)

    def for_all(self, holds: Node) -> Node:
        """As `Graph.for_all`."""
        return holds if holds.owner == SHARED else self._folded("logical_and", [holds], holds)

    def fold(self, combine: Callable[[Any, Any], Any], terms: list[Any]) -> Any:
        """Join terms that each come once for each member. Return `None` if all are shared."""
        if all(type(term) is not Tracer or term.node.owner == SHARED for term in terms):
            return None
        joined = functools.reduce(combine, terms)
        pair = combine(joined, joined).node
        nodes = [term.node for term in terms if type(term) is Tracer]
        is_alike = all(node.shape is None and node.dtype == pair.dtype for node in nodes)
        if not (is_alike and len(nodes) == len(terms) and pair.args == (joined.node,) * 2):
            self.refuse("these terms cannot be folded")
        return Tracer(self, self._folded(pair.op, nodes, joined.node))

    def _folded(self, op: str, terms: list[Node], guess: Node) -> Node:
        node = self.node(FOLD + op, tuple(terms), None, guess.dtype, guess.place)
        node.owner, self._guesses[node] = SHARED, guess
        return node

    def evaluate(self, target: Node) -> Any:
        """Guess a fold from the representatives. A wrong guess only fails the guard it leads to."""
        for node in ancestors([target], self._values.__contains__):
            if node in self._guesses and node not in self._values:
                self._values[node] = super().evaluate(self._guesses[node])
        return super().evaluate(target)


def _refuse_position() -> None:
    if graph := current_graph.get():
        graph.refuse("each parameter has random numbers of its own")


def plan(
    signature: tracing.Signature,
    kinds: Kinds,
    arrays: list[Any],
    numbers: list[float],
    outcomes: tuple[bool, ...],
) -> tuple[Graph, Plan]:
    """Trace the representatives, as `tracing.trace` would all, and plan the whole step."""
    members = {**kinds.members, SHARED: np.array([SHARED])}
    array_owners = [spec.owner for spec in signature.arrays]
    number_owners = [owner for _, owner in signature.numbers]
    few_arrays = [i for i, owner in enumerate(array_owners) if owner in members]
    few_numbers = [i for i, owner in enumerate(number_owners) if owner in members]
    few = tracing.Signature(
        kinds.function,
        [signature.arrays[i] for i in few_arrays],
        [signature.numbers[i] for i in few_numbers],
    )
    given = [arrays[i] for i in few_arrays], [numbers[i] for i in few_numbers]
    with setting(position_watcher, _refuse_position):
        traced = tracing.trace(few, *given, outcomes, graph_type=RepeatingGraph)

    inputs, register_owners = [], [*number_owners]
    for shape, dtype, _, owner, writable, optional, _ in signature.arrays:
        inputs.append(Buffer(shape, dtype, writable, len(register_owners) if optional else None))
        if optional:
            register_owners.append(owner)
    registers, buffers = (copies_of(owners, members) for owners in (register_owners, array_owners))
    return traced.graph, Expansion(members, registers, buffers, inputs).of(make_plan(traced))
