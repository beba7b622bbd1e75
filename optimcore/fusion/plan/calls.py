"""Make fewer calls: skip those whose results are not selected, and batch those that are alike."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from optimcore.arrays.memory import HOST
from optimcore.fusion.trace.graph import Node

Condition = tuple[Node, bool]
"""A boolean scalar, and the value that it must have."""

_MOST_ON_HOST, _MOST_ON_DEVICE = 2**16, 2**26
"""The elements of one stack. On the host, a batch saves only Python's time, and costs cache."""


class PythonCall(NamedTuple):
    """A call, the results that are used, and what must hold for any of them to matter."""

    node: Node
    results: list[Node]
    conditions: list[Condition]

    @property
    def needs(self) -> list[Node]:
        """What must be ready before it."""
        return [*self.node.args, *(node for node, _ in self.conditions)]

    @property
    def numbers(self) -> list[Node]:
        """The scalars that it reads and writes."""
        return [node for node in (*self.needs, *self.results) if node.shape is None]


class Calls(NamedTuple):
    """A step of a plan: one call to Python. For several members, it is given stacks of arrays."""

    members: list[PythonCall]

    @property
    def columns(self) -> list[tuple[Node, ...]]:
        """For each argument, its node in each member."""
        return list(zip(*(member.node.args for member in self.members), strict=True))


def conditions(nodes: list[Node], roots: Iterable[Node]) -> dict[Node, list[Condition]]:
    """Return, for each call, the conditions of the `where`s that all paths to `roots` go through.

    This is read off the graph, and not off `cond`, since a value may leak from a side.
    """
    if not any(node.op == "call" for node in nodes):
        return {}
    needed: dict[Node, frozenset[Condition]] = dict.fromkeys(roots, frozenset())
    for node in reversed(nodes):
        selects = node.op == "where" and node.args[0].shape is None
        for position, arg in enumerate(node.args):
            when = needed[node]
            if selects and position:
                when = when | {(node.args[0], position == 1)}
            needed[arg] = needed[arg] & when if arg in needed else when
    return {
        node: sorted(needed[node], key=lambda condition: (condition[0].index, condition[1]))
        for node in nodes
        if node.op == "call"
    }


def _form(call: PythonCall) -> Any:
    """Return what is equal for calls that can be made as one."""
    node = call.node
    ranks = {len(arg.shape) for arg in node.args if arg.shape}
    gives_arrays = all(result.shape is not None for result in call.results)
    if len(ranks) != 1 or not gives_arrays or not node.detail.takes_stacks(*ranks):
        return node
    arrays = [(arg.shape, arg.dtype, arg.place) if arg.shape else arg for arg in node.args]
    return node.detail.key, *arrays


def batches(calls: list[PythonCall]) -> Iterator[Calls]:
    """Batch calls that are ready at one time. One may use the results of those before it."""
    earlier: dict[Node, list[Node]] = {}  # The calls that each must follow.
    depth: dict[Node, int] = {}
    alike: dict[Any, list[PythonCall]] = defaultdict(list)
    last_effect: list[Node] = []
    for call in calls:
        node = call.node
        earlier[node] = [x.args[0] for x in call.needs if x.op == "result" and x.args[0] in depth]
        if node.detail.has_effects:
            earlier[node], last_effect = earlier[node] + last_effect, [node]
        depth[node] = 1 + max(map(depth.__getitem__, earlier[node]), default=0)
        alike[depth[node], _form(call)].append(call)
    return _in_order(earlier, [part for group in alike.values() for part in _limited(group)])


def _limited(group: list[PythonCall]) -> Iterator[Calls]:
    arrays = [node for node in (*group[0].node.args, *group[0].results) if node.shape]
    most = _MOST_ON_HOST if all(node.place is HOST for node in arrays) else _MOST_ON_DEVICE
    count = max(most // max([1, *(math.prod(node.shape or ()) for node in arrays)]), 1)
    for start in range(0, len(group), count):
        yield Calls(group[start : start + count])


def _in_order(earlier: dict[Node, list[Node]], steps: list[Calls]) -> Iterator[Calls]:
    """Keep the trace's order where batches allow, so that one tensor's temporaries die early."""
    step_of = {member.node: step for step in steps for member in step.members}
    done: set[Node] = set()
    pending = list(reversed(earlier))
    while pending:
        if (node := pending.pop()) in done:
            continue
        members = [member.node for member in step_of[node].members]
        if waiting := [x for member in members for x in earlier[member] if x not in done]:
            pending += [node, *reversed(waiting)]
        else:
            done.update(members)
            yield step_of[node]
