"""The graph that tracing records: one node for each distinct value."""

import math
import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np

from optimcore.arrays import bits
from optimcore.arrays.cuda import readable
from optimcore.arrays.memory import HOST, Place, to_numpy
from optimcore.arrays.namespace import flat_index, on_numbers
from optimcore.fusion.trace.dtypes import BOOL, NUMBER_DTYPES, NUMBER_TYPES
from optimcore.fusion.trace.journal import Journal

LARGEST_EXACT_INTEGER = 2**53
"""Scalars are kept as float64."""

REDUCTIONS = {"sum": 0.0, "max": -math.inf, "min": math.inf}
"""Each one's result for no elements."""
IN_MEMORY = ("buffer", "captured", "result", "reduce")
FOR_CHECK = "check"
ROUGH = "rough"
"""The detail of a sum of squares that needs only float32's precision."""
SHARED, SEVERAL = -1, -2
"""Owners other than one parameter's position: the value depends on none, or on more than one."""


tracing_tensors = ContextVar("tracing_tensors", default=False)
"""Whether a new graph's arrays stand for PyTorch's tensors, though they have NumPy's manners."""


class Untraceable(Exception):
    """The step does something that a plan cannot hold."""

    journal: Journal | None = None
    """The calls that the step had made by then."""


class Impure(Untraceable):
    """The rule does something that a plan would not repeat. The message says where."""


def fits_register(number: float) -> bool:
    """Whether a Python number is unchanged by being kept as float64."""
    return type(number) is not int or abs(number) <= LARGEST_EXACT_INTEGER


class Node:
    """A value of the step.

    Attributes:
        op: What makes it. Arrays come from `buffer` (an input), `captured` (from a closure),
            `result` (of a `call` to Python), `fill`, `index`, and what `axes.py` makes: `reshape`,
            `broadcast` and `reduce`, `intrinsics.py`'s `block_max` and `spread`, and `listing.py`'s
            `listed`; scalars from `register` (an input), `constant`, `result`, `guard` and the
            reductions; both from elementwise operations.
        args: The nodes that it is made from.
        detail: The position of an input or a result, a constant's value, or what to call: for a
            captured array that may be replaced, to get the present one.
        shape: `None` for a scalar, which lives in a register. A 0-d array is usually one too.
        dtype: A NumPy dtype.
        place: Where the eager rule would hold it; `None` for a Python number.
        owner: The one parameter that it depends on, or `SHARED`, or `SEVERAL`.
        index: Its position in the graph, which is after those of its arguments.
    """

    __slots__ = ("args", "detail", "dtype", "index", "op", "owner", "place", "shape")

    op: str
    args: tuple["Node", ...]
    detail: Any
    shape: tuple[int, ...] | None
    dtype: np.dtype[Any]
    place: Place | None
    owner: int
    index: int


def ancestors(roots: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """Return `roots` and all that they depend on, in order, without looking behind `stop`."""
    found = {root.index: root for root in roots}
    pending = list(found.values())
    while pending:
        node = pending.pop()
        if stop is None or not stop(node):
            for arg in node.args:
                if arg.index not in found:
                    found[arg.index] = arg
                    pending.append(arg)
    return [found[index] for index in sorted(found)]


class Graph:
    """The nodes of one trace, and the branches that it took.

    Args:
        outcomes: What the first guards are known to give. Later ones are evaluated.
        lowerings: By name, the array functions that are recorded in terms of simpler ones.
    """

    has_lines = True
    """Whether kernels will see whole arrays, and so can broadcast and reduce along axes."""

    def __init__(self, outcomes: tuple[bool, ...], lowerings: dict[str, Any]) -> None:
        self.lowerings = lowerings
        self.has_tensors = tracing_tensors.get()
        self.guards: list[Node] = []
        # A rule that is traced in a sandbox holds stand-ins, which a call at run time must not get.
        self.original: Callable[[Any], Any] = lambda value: value
        self.check_at: int | None = None  # The position of the guard that is a check.
        self.outcomes = list(outcomes)
        self.requirements = 0  # The number of guards that have no other side to trace.
        self.refusal: Exception | None = None
        self.journal = Journal()
        self.effects: list[Node] = []  # The calls that run even if their results are unused.
        # For each `cond` whose two sides are both traced: when this one counts, and its start.
        self.branches: list[tuple[Node, int]] = []
        self.predicates: set[Node] = set()  # Those of all such `cond`s so far.
        self._held: dict[int, tuple[Any, Any]] = {}
        self._constants: dict[str, Node] = {}
        self.call_results: dict[Any, Any] = {}
        self._nodes: dict[Any, Node] = {}
        self._values: dict[Node, Any] = {}
        self._decided: dict[Node, bool] = {}

    def refuse(self, message: str) -> NoReturn:
        """Raise `Untraceable`, and keep the first, so that a rule's `except` cannot hide it."""
        error = Untraceable(message)
        self.refusal = self.refusal or error
        raise error

    def refuse_on_tensors(self, what: str) -> None:
        """Refuse something that may not mean for tensors what it means for NumPy's arrays."""
        if self.has_tensors:
            self.refuse(
                f"it uses {what}, and on tensors only operators and the array API's functions "
                "are traced"
            )

    def hold(self, array: Any) -> None:
        """Note a real array that the plan will read, which must still be as at its first use."""
        contents = array.shape, zlib.crc32(to_numpy(array).tobytes())
        if self._held.setdefault(id(array), (array, contents))[1] != contents:
            self.refuse("an array was changed in place after it had met a traced one")

    def finish(self) -> None:
        """Raise unless the trace can be trusted."""
        if self.refusal:
            raise self.refusal
        for array, _ in self._held.values():
            self.hold(array)

    @property
    def size(self) -> int:
        """The index of the newest node."""
        return len(self._nodes)

    def node(
        self,
        op: str,
        args: tuple[Node, ...],
        shape: tuple[int, ...] | None,
        dtype: np.dtype[Any],
        place: Place | None,
        detail: Any = None,
    ) -> Node:
        """Return the node of this description, which is made only once."""
        key = (op, args, shape, dtype, place and place.device_name, place and place.library, detail)
        fresh = Node()
        node = self._nodes.setdefault(key, fresh)
        if node is fresh:
            node.op, node.args, node.detail, node.index = op, args, detail, len(self._nodes)
            node.shape, node.dtype, node.place = shape, dtype, place
            owner = SHARED
            for arg in args:
                if arg.owner != owner and arg.owner != SHARED:
                    owner = arg.owner if owner == SHARED else SEVERAL
            node.owner = owner
        return node

    def known(self, node: Node, value: Any, owner: int = SHARED) -> Node:
        """Record the value that an input has in the step being traced."""
        self._values[node] = value
        node.owner = owner
        return node

    def constant(self, value: bool | int | float) -> Node:
        """Return the node of a Python number."""
        text = repr(value)  # As numbers, 0.0 equals -0.0 and NaN equals nothing.
        if text not in self._constants:
            if not fits_register(value):
                self.refuse(f"the integer {value} is too large for a register")
            node = self.node("constant", (), None, NUMBER_DTYPES[type(value)], None, text)
            self._constants[text] = self.known(node, value)
        return self._constants[text]

    def decide(self, predicate: Node) -> bool:
        """Return what a boolean scalar is in this step, and record a guard that it stays so."""
        if predicate not in self._decided:
            position = len(self.guards)
            if position == len(self.outcomes):
                self.outcomes.append(bool(self.evaluate(predicate)))
            self._decided[predicate] = holds = self.outcomes[position]
            if not holds:
                predicate = self.node("logical_not", (predicate,), None, BOOL, predicate.place)
            self.guards.append(self.node("guard", (predicate,), None, BOOL, None))
            return holds
        return self._decided[predicate]

    def for_all(self, holds: Node) -> Node:
        """Return whether a condition holds for every parameter that its owner stands for."""
        return holds

    def check(self, predicate: Node) -> None:
        """Record a guard whose failure is an error, and mark the reductions made only for it."""
        self.check_at = len(self.guards)
        self.outcomes[self.check_at : self.check_at + 1] = [True]
        self.decide(predicate)
        self.guards[-1].detail = FOR_CHECK
        for node in ancestors([predicate], lambda node: node.op in REDUCTIONS):
            if node.op in REDUCTIONS:
                (operand,) = node.args
                operand = operand.args[0] if operand.op == "listed" else operand
                reads_loss = operand.shape == () and node.owner == SHARED
                if reads_loss or any(arg.dtype == BOOL for arg in operand.args):
                    node.detail = FOR_CHECK

    def evaluate(self, target: Node) -> Any:
        """Compute `target` for the step being traced, with the array library itself."""
        values = self._values
        if target in values:
            return values[target]
        needed = [node for node in ancestors([target], values.__contains__) if node not in values]
        uses = Counter(arg for node in needed for arg in node.args)
        with np.errstate(all="ignore"):
            for node in needed:
                values[node] = _compute(node, [values[arg] for arg in node.args])
                for arg in node.args:
                    uses[arg] -= 1
                    # Whole models' worth of temporaries would pile up.
                    if not uses[arg] and arg.shape is not None and arg.args:
                        del values[arg]
        return values[target]


current_graph = ContextVar[Graph | None]("current_graph", default=None)
"""The graph that is being traced."""


def _compute(node: Node, args: list[Any]) -> Any:
    """Arrays are the library's, and scalars are Python numbers, as registers are."""
    if node.op == "call":
        return node.detail.run(args)
    if node.op == "result":
        value = args[0][node.detail]
        return value if node.shape is not None else NUMBER_TYPES[node.dtype](value)
    place = node.place or HOST
    if node.op == "listed":
        return args[0]
    if node.op in REDUCTIONS:
        if 0 in args[0].shape:
            return REDUCTIONS[node.op]
        return float(readable(getattr(place.xp, node.op)(args[0])))
    if node.op == "reduce":
        pairs = zip(args[0].shape, node.shape or (), strict=True)
        axes = tuple(axis for axis, (old, new) in enumerate(pairs) if old != new)
        return getattr(place.xp, node.detail[0])(args[0], axis=axes, keepdims=True)
    if node.op == "index":
        return flat_index(place.xp.broadcast_to(place.zeros((), BOOL), node.shape), node.dtype)
    if node.op == "bitcast":
        return bits.bitcast(args[0], node.dtype.name)
    if node.op == "block_max":
        return bits.block_max(args[0])
    if node.op == "spread":
        return bits.spread(args[0], node.shape or ())
    if node.op == "reshape":
        return place.xp.reshape(args[0], node.shape)
    if node.shape is None:
        value = args[0] if node.op == "astype" else on_numbers(node.op, *args)
        return np.asarray(value).astype(node.dtype).item()
    operands = [
        place.copy(value, arg.dtype) if arg.shape is None else value
        for arg, value in zip(node.args, args, strict=True)
    ]
    if node.op in ("fill", "broadcast"):
        return place.xp.broadcast_to(operands[0], node.shape)
    if node.op == "astype":
        return operands[0].astype(node.dtype)
    return getattr(place.xp, node.op)(*operands)
