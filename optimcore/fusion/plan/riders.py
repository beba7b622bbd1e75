"""Find the reductions that the commit pass can make, since they only feed scalars that are stored.

Any other needs a pass of its own before the commit, which then computes the same values again.
"""

from collections.abc import Callable
from typing import NamedTuple

from optimcore.fusion.plan.passes import Output, clusters
from optimcore.fusion.trace.graph import REDUCTIONS, Node, ancestors


class Riders(NamedTuple):
    """What waits for the commit.

    Attributes:
        reductions: Each one that rides, and a scalar without which its result is not used.
        late: Those, and all that is computed from them.
    """

    reductions: dict[Node, Node | None]
    late: set[Node]


def find(
    nodes: list[Node], roots: list[Node], stores: list[Output], is_operand: Callable[[Node], bool]
) -> Riders:
    """Return the riders among `nodes`, which are in order. `roots` must precede the commit."""
    arrays = [store for store in stores if store.target.shape]
    needed = {*roots, *(value for _, value in arrays)}
    used_if: dict[Node, Node | None] = {x: None for target, x in stores if not target.shape}
    for node in reversed(nodes):
        if node in needed or not _is_scalar_work(node):
            needed.update(node.args)
            continue
        for position, arg in enumerate(node.args):
            is_chosen = node.op == "where" and position == 1
            condition = used_if[node] or (node.args[0] if is_chosen else None)
            if used_if.setdefault(arg, condition) is not condition:
                used_if[arg] = None

    # A row that visits only listed rows cannot reduce, and would write under one that does.
    listed = {target for target, value in arrays if value.op == "listed"}
    candidates = [
        Output(node, node.args[0])
        for node in nodes
        if node.op in REDUCTIONS and node not in needed and node.args[0].shape
        if not listed or listed.isdisjoint(ancestors(node.args, is_operand))
    ]
    reductions: dict[Node, Node | None] = {}
    for cluster in clusters([*arrays, *candidates], is_operand) if candidates else ():
        own = [output for output in cluster if output.target.shape]
        # A rider joins one row. To join several might give a kernel too many arrays.
        if own and own[0].value.op != "listed" and len(clusters(own, is_operand)) == 1:
            reductions |= {node: used_if[node] for node, _ in cluster if not node.shape}
    late = set(reductions)
    for node in nodes if late else ():
        if not late.isdisjoint(node.args):
            late.add(node)
    return Riders(reductions, late)


def _is_scalar_work(node: Node) -> bool:
    if node.op == "fill":
        return node.shape == ()
    return node.shape is None and node.op != "call" and node.op not in REDUCTIONS
