"""Trace a sparse gradient as its dense form, and keep to its listed rows wherever that is exact.

The dense form, and the mask of the listed rows, come from calls. A reduction of the gradient, and
a store that the mask confines, are rewritten to do without them. What is not rewritten keeps the
calls in the plan, and is right at the cost of the whole parameter.
"""

import functools
import math
from typing import Any, NamedTuple

from optimcore.arrays import sparse
from optimcore.fusion.plan.passes import Output, clusters
from optimcore.fusion.trace import calls, operations
from optimcore.fusion.trace.dtypes import BOOL, FLOAT
from optimcore.fusion.trace.graph import IN_MEMORY, REDUCTIONS, Graph, Node, ancestors

_JOINS = {"max": "maximum", "min": "minimum"}


class Listing(NamedTuple):
    """The inputs of one sparse gradient: two buffers, and two registers that binding sets."""

    indices: Node
    values: Node
    length: Node
    present: Node


def _is_operand(node: Node) -> bool:
    return node.shape is None or node.op in IN_MEMORY


class ListingGraph(Graph):
    """A graph some of whose gradients are sparse."""

    def __init__(self, outcomes: tuple[bool, ...], lowerings: dict[str, Any]) -> None:
        super().__init__(outcomes, lowerings)
        self._of_dense: dict[Node, Listing] = {}
        self._of_mask: dict[Node, Listing] = {}

    def expand(self, listing: Listing, rows: int) -> tuple[Node, Node]:
        """Return the dense form and the mask."""
        indices, values, *_ = listing

        def called(function: Any, args: tuple[Node, ...], rest: Any, dtype: Any) -> Node:
            bound: Any = functools.partial(function, length=rows, place=values.place)
            bound.__name__ = function.__name__
            call = self.node("call", args, None, BOOL, None, calls.Call.of(bound, len(args)))
            return self.node("result", (call,), (rows, *rest), dtype, values.place, 0)

        dense = called(sparse.scattered, (indices, values), (values.shape or ())[1:], values.dtype)
        mask = called(sparse.listed, (indices,), (), BOOL)
        self._of_dense[dense] = self._of_mask[mask] = listing
        return dense, mask

    def node(self, op: str, args: tuple[Node, ...], *description: Any) -> Node:
        """As `Graph.node`."""
        narrowed = self._reduction(op, args[0]) if op in REDUCTIONS else None
        return narrowed or super().node(op, args, *description)

    def _reduction(self, name: str, operand: Node) -> Node | None:
        """Reduce a function of the gradient alone. All rows that are not listed give one value."""
        arrays = [x for x in ancestors([operand], _is_operand) if x.shape is not None]
        dense, *others = [x for x in arrays if x.op in (*IN_MEMORY, "index")] or [operand]
        if others or dense not in self._of_dense or any(x.shape != dense.shape for x in arrays):
            return None
        listing, place, shape = self._of_dense[dense], dense.place, dense.shape or ()
        fills = {x: x.args[0] for x in arrays if x.op == "fill"}
        zero = operations.cast(self, self.constant(0.0), dense.dtype, place)
        elsewhere = self._rebuilt(arrays, {dense: zero, **fills}, None)[operand]
        on_rows = self._rebuilt(arrays, {dense: listing.values, **fills}, shape)[operand]
        total = super().node(name, (self._listed(on_rows, listing, shape),), None, FLOAT, place)

        def scalar(op: str, *args: Node, dtype: Any = FLOAT) -> Node:
            return self.node(op, args, None, dtype, place)

        rest = scalar("subtract", self.constant(float(shape[0])), scalar("astype", listing.length))
        count = scalar("multiply", rest, self.constant(float(math.prod(shape[1:]))))
        if name == "sum":
            joined = scalar("add", total, scalar("multiply", elsewhere, count))
        else:
            joined = scalar(_JOINS[name], total, elsewhere)
        return scalar("where", scalar("less", self.constant(0.0), count, dtype=BOOL), joined, total)

    def _rebuilt(self, arrays: list[Node], made: dict[Node, Node], shape: Any) -> dict[Node, Node]:
        """Add to `made` what each of `arrays` becomes, when computed from those replacements."""
        for x in arrays:
            if x not in made and any(arg in made for arg in x.args) and not _is_operand(x):
                args = tuple(made.get(arg, arg) for arg in x.args)
                made[x] = self.node(x.op, args, shape, x.dtype, x.place, x.detail)
        return made

    def _listed(self, value: Node, listing: Listing, shape: Any) -> Node:
        args = value, listing.indices, listing.length
        return self.node("listed", args, shape, value.dtype, value.place)

    def narrowed(self, stores: list[Output]) -> list[Output]:
        """Return the stores. Those that read each other keep to the listed rows, or none does."""
        result = [store for store in stores if store.target.shape is None]
        arrays = [store for store in stores if store.target.shape is not None]
        # The arrays that are stored to, and what a kernel computes from them.
        overwritten = {store.target for store in arrays}
        for node in ancestors([store.value for store in arrays], _is_operand):
            if not (_is_operand(node) or overwritten.isdisjoint(node.args)):
                overwritten.add(node)
        for cluster in clusters(arrays, _is_operand, overwritten):
            made = [x for x in map(self._on_listed_rows, cluster) if x]
            is_whole = len(made) == len(cluster) and len({x.value.args[1] for x in made}) == 1
            result += made if is_whole else cluster
        return result

    def _on_listed_rows(self, store: Output) -> Output | None:
        """Rewrite `x = where(mask, new, x)`, if each element of `new` needs only its own."""
        target, value = store
        conditions: list[Node] = []
        while value.op == "where" and value.args[2] is target and len(conditions) < 2:
            conditions.append(value.args[0])
            value = value.args[1]
            if conditions[-1].shape is not None:
                break
        mask = conditions.pop() if conditions else target
        while mask.op in ("broadcast", "reshape", "astype"):
            (mask,) = mask.args
        # A missing gradient lists no rows, so its presence need not be tested.
        if (listing := self._of_mask.get(mask)) is None or conditions not in (
            [],
            [listing.present],
        ):
            return None
        arrays = [x for x in ancestors([value], _is_operand) if x.shape is not None]
        if any(x.shape != target.shape for x in arrays):
            return None
        own = {x: listing.values for x in arrays if self._of_dense.get(x) == listing}
        value = self._rebuilt(arrays, own, target.shape).get(value, value)
        return Output(target, self._listed(value, listing, target.shape))
