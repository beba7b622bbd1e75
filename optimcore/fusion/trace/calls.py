"""Python that runs between the kernels: schedules, and the array library's own functions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import optree

from optimcore import tree
from optimcore.arrays import control
from optimcore.arrays.memory import place_of, read_only
from optimcore.arrays.namespace import ELEMENTWISE, PYTHON_NUMBERS, Symbolic, is_array
from optimcore.fusion.trace import callers, operations
from optimcore.fusion.trace.dtypes import BOOL, NUMBER_DTYPES
from optimcore.fusion.trace.graph import Graph, Node, Untraceable
from optimcore.fusion.trace.journal import Journal, watching

_ELEMENTWISE = ELEMENTWISE | {"astype", "copy", "imag", "nan_to_num"}
_ON_STACKS = {"matmul", "cholesky", "eigh", "eigvalsh", "inv", "qr", "svd", "svdvals"}


class ClosesOverTracer(Exception):
    """The function holds a traced value, so it cannot be called once tracing is over."""


@dataclass(eq=False)
class Call:
    """A function, and its arguments with gaps for the traced ones."""

    function: Callable[..., Any]
    structure: optree.PyTreeSpec
    leaves: list[Any]
    gaps: list[int]
    has_effects: bool = False
    """It is a `call` of what may be a user's function, and so runs once a step, in its turn."""

    @classmethod
    def of(cls, function: Callable[..., Any], count: int = 1) -> "Call":
        """Return the call of a function of `count` traced values."""
        structure = optree.tree_structure(((0,) * count, {}))
        return cls(function, structure, [None] * count, list(range(count)))

    @property
    def name(self) -> str:
        """What messages call it: for one that passes its work on, as `call` does, what it runs."""
        given = next(iter(self.leaves), None)
        function = given if callable(given) else self.function
        name = given if isinstance(given, str) else getattr(function, "__name__", "function")
        return name.lstrip("_")

    @property
    def is_elementwise(self) -> bool:
        """Whether each element of its result comes from the same element of the traced arrays."""
        function = self.function
        is_ufunc = type(function).__name__ == "ufunc" and not getattr(function, "signature", None)
        is_known = is_ufunc or (self.name in _ELEMENTWISE and function is not control.call)
        return is_known and not any(is_array(leaf) and leaf.ndim for leaf in self.leaves)

    def takes_stacks(self, rank: int) -> bool:
        """Whether, given arrays of this rank with one more leading axis, it does each by itself."""
        given = [leaf for position, leaf in enumerate(self.leaves) if position not in self.gaps]
        if self.function is control.call:
            is_ours = not self.has_effects and hasattr(given[0], "takes_stacks")
            return is_ours and not any(map(is_array, given))
        is_plain = all(type(leaf) in (str, bool) for leaf in given)
        return is_plain and rank >= 2 and getattr(self.function, "__name__", "") in _ON_STACKS

    @property
    def key(self) -> tuple[Any, ...]:
        """What is equal for calls that differ only in their traced arguments."""
        leaves = ((type(x), x) if _is_hashable(x) else id(x) for x in self.leaves)
        return self.function, self.structure, *self.gaps, *leaves

    def __call__(self, values: list[Any], journal: Journal | None = None) -> Any:
        leaves = self.leaves.copy()
        for gap, value in zip(self.gaps, values, strict=True):
            leaves[gap] = read_only(value) if self.has_effects else value
        args, kwargs = self.structure.unflatten(leaves)
        if journal is None or not self.has_effects:
            return self.function(*args, **kwargs)
        if found := journal.replay(args):
            return found[0]
        try:
            result = self.function(*args)
        except Untraceable:
            raise
        except Exception as error:
            if isinstance(error, ValueError) and "read-only" in str(error):
                raise Untraceable("a function given to call changes its argument") from error
            journal.note(args, error)
            raise
        journal.note(args, result)
        return result

    def run(self, values: list[Any], journal: Journal | None = None) -> list[Any]:
        """Call the function, and return the leaves of its result."""
        result = self(values, journal)
        return [result] if type(result) in (float, np.ndarray) else tree.leaves(result)


def record(
    graph: Graph,
    function: Callable[..., Any],
    args: Any,
    kwargs: Any,
    is_kept: Callable[[Any], bool] | None = None,
) -> Any:
    """Record a call whose arguments hold nodes, and return its result with nodes for leaves.

    Containers among the arguments are copied, except those for which `is_kept` holds.
    """
    leaves, structure = optree.tree_flatten((args, kwargs), is_kept)
    gaps = [position for position, leaf in enumerate(leaves) if isinstance(leaf, Node)]
    nodes = tuple(
        leaves[gap] if leaves[gap].place is None else operations.as_array(graph, leaves[gap])
        for gap in gaps
    )
    call = Call(function, structure, [None if isinstance(x, Node) else x for x in leaves], gaps)
    call.has_effects = function is control.call and not callers.is_pure(args[0])
    if call.has_effects and any(node.place for node in nodes):
        graph.refuse_on_tensors("call with an array")
    node = graph.node("call", nodes, None, BOOL, None, call)
    for leaf in call.leaves if function is not control.call or callers.issued_by_user() else ():
        if is_array(leaf):
            graph.hold(leaf)

    # Running it is the only way to learn the shapes of its results; once serves all like calls.
    key = (*call.key, *((arg.shape, arg.dtype, arg.place) for arg in nodes))
    if call.has_effects or not _is_hashable(key):
        key = (node,)
    if key not in graph.call_results:
        graph.call_results[key] = _first_run(graph, node)
    descriptions, nesting = graph.call_results[key]
    if call.has_effects and any(place for *_, place in descriptions):
        graph.refuse_on_tensors("an array from call")
    return nesting.unflatten(
        operations.as_operand(graph, graph.node("result", (node,), shape, dtype, place, position))
        for position, (shape, dtype, place) in enumerate(descriptions)
    )


def _first_run(graph: Graph, node: Node) -> tuple[list[Any], optree.PyTreeSpec]:
    size = graph.size
    try:
        with np.errstate(all="ignore"), watching(None):
            values = [graph.evaluate(arg) for arg in node.args]
            results, nesting = optree.tree_flatten(node.detail(values, graph.journal))
        descriptions = [_describe(result) for result in results]
    except Exception as error:
        # What was made of tracers is of no use to another run.
        if isinstance(error, ClosesOverTracer) or graph.size != size:
            graph.journal.forget(node.detail.leaves[:1])
        # Whether it raises may depend on the data, so a rule's `except` must not be traced.
        if not isinstance(error, ClosesOverTracer):
            graph.refusal = graph.refusal or error
        raise
    if node.detail.has_effects:
        graph.effects.append(graph.known(node, results, node.owner))
    return descriptions, nesting


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _describe(result: Any) -> tuple[Any, Any, Any]:
    if isinstance(result, Symbolic):
        raise ClosesOverTracer
    if type(result) in PYTHON_NUMBERS:
        return None, NUMBER_DTYPES[type(result)], None
    if is_array(result):
        return tuple(result.shape), result.dtype, place_of(result)
    raise Untraceable(f"a call returned a {type(result).__name__}, not numbers or arrays")
