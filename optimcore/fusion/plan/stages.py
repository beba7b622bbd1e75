"""Decide when, and on which device, each node of a graph is computed.

Time goes in rounds. A round has any number of turns, which cycle through scalars on the host,
calls to Python, and scalars on a device; it ends with one pass over the arrays. What that pass
reduces or stores is ready in the next round. Elementwise arrays have no pass of their own: they
are recomputed wherever they are needed, unless that would repeat the work of many rounds.
"""

from optimcore.arrays.memory import HOST, Place
from optimcore.fusion.plan.calls import Condition
from optimcore.fusion.trace.graph import FOR_CHECK, IN_MEMORY, REDUCTIONS, Node

Time = tuple[int, int]
"""A round, and a turn in it."""

HOST_SCALARS, CALLS, DEVICE_SCALARS = range(3)
ARRAYS = 3 * 10**9
"""The last turn of a round."""

_MOST_ROUNDS_REPEATED = 16
"""Without a limit, a chain of n reductions would need n kernels of up to n operations."""


def _next_turn(time: Time, kind: int) -> Time:
    return time[0], time[1] + (kind - time[1]) % 3


class Stages:
    """When the nodes, given in order, are ready.

    A call waits for the `predicates` of `cond` among its `conditions`. It gives up any other
    condition that the host does not know by then, since waiting could cost more than the call.

    Attributes:
        ready: The first time at which a node can be used.
        site: Where a scalar is computed.
        stored_in: The round in which an elementwise array is written out, to be read later.
        conditions: Those that each call is left with.
    """

    def __init__(
        self, nodes: list[Node], conditions: dict[Node, list[Condition]], predicates: set[Node]
    ) -> None:
        self.conditions: dict[Node, list[Condition]] = {}
        self.ready: dict[Node, Time] = {}
        self.site: dict[Node, Place] = {}
        self.stored_in: dict[Node, int] = {}
        self._repeated: dict[Node, int] = {}
        ready, site = self.ready, self.site
        last_guard = last_effect = (0, 0)
        for node in nodes:
            time = (0, 0)
            for arg in node.args:
                if ready[arg] > time:
                    time = ready[arg]
            if node.op == "call":
                # Kernels may run ahead of a guard, since they only fill scratch; Python may raise.
                known = [(x, value) for x, value in conditions[node] if x in ready]
                awaited = (ready[x] for x, _ in known if x in predicates)
                time = max(time, last_guard, *awaited, *map(self._in_memory, node.args))
                time = _next_turn(time, CALLS)
                self.conditions[node] = [
                    (x, value)
                    for x, value in known
                    if x in predicates or (site[x] is HOST and ready[x] <= time)
                ]
                if node.detail.has_effects:
                    time = last_effect = max(time, last_effect)
            elif node.op == "guard":
                time = _next_turn(max(time, last_guard), HOST_SCALARS)
                # Calls do not wait for a check, or it could not share a pass that follows them.
                last_guard = last_guard if node.detail is FOR_CHECK else time
                site[node] = HOST
            elif node.op in REDUCTIONS or node.op == "reduce":
                time = (time[0] + 1, 0)
                site[node] = node.place or HOST
            elif node.op == "broadcast":
                time = self._in_memory(node.args[0])
            elif node.op == "result" or not node.args:
                site[node] = HOST
            elif node.shape is None:
                devices = {site[arg] for arg in node.args if site[arg] is not HOST}
                site[node] = devices.pop() if len(devices) == 1 else HOST
                time = _next_turn(time, HOST_SCALARS if site[node] is HOST else DEVICE_SCALARS)
            elif time[0]:
                self._limit_repeats(node, time[0])
            ready[node] = time

    def _limit_repeats(self, node: Node, round: int) -> None:
        """Count the rounds whose work an elementwise `node` repeats, and cut a long chain."""
        most = 0
        for arg in node.args:
            if (repeated := self._repeated.get(arg)) is None:
                continue
            if self.ready[arg][0] < round:
                repeated += 1
                if repeated >= _MOST_ROUNDS_REPEATED and arg.place:
                    self._in_memory(arg)
                if arg in self.stored_in:
                    continue
            most = max(most, repeated)
        self._repeated[node] = most

    def _in_memory(self, node: Node) -> Time:
        if node.shape is None or node.op in IN_MEMORY:
            return self.ready[node]
        self.stored_in[node] = self.ready[node][0]
        return self.stored_in[node] + 1, 0
