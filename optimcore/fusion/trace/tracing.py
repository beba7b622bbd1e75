"""Run a step on tracers, and check that its results can be stored over its inputs."""

import functools
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from optimcore.arrays.control import call_watcher
from optimcore.arrays.memory import Place
from optimcore.fusion.plan.passes import Output
from optimcore.fusion.plan.planner import Trace
from optimcore.fusion.plan.sharding import Exchange, GuessingGraph, Part, narrow
from optimcore.fusion.protocol import ANY, Buffer
from optimcore.fusion.trace import exactness, operations
from optimcore.fusion.trace.dtypes import BOOL, NUMBER_DTYPES
from optimcore.fusion.trace.graph import SHARED, Graph, Impure, Node, Untraceable, current_graph
from optimcore.fusion.trace.journal import Journal
from optimcore.fusion.trace.listing import Listing, ListingGraph
from optimcore.fusion.trace.lowerings import LOWERINGS
from optimcore.fusion.trace.tracer import Tracer, apply, to_node, watch_call

_MOST_RETRIES = 3


class Input(NamedTuple):
    """An array that a step is given.

    Attributes:
        shape: Its shape.
        dtype: Its NumPy dtype.
        place: Where it lives.
        owner: The parameter that it belongs to.
        writable: The step may give it a new value.
        optional: It may be `None`, and then reads as zeros.
        part: What this process holds of it, if not all.
    """

    shape: tuple[int, ...]
    dtype: Any
    place: Place
    owner: int = SHARED
    writable: bool = False
    optional: bool = False
    part: Part | None = None


class Sparse(NamedTuple):
    """Two optional inputs whose first length is `ANY`, which stand for an array of `rows` rows.

    In their places the function is given that array, and whether each of its rows is listed.
    """

    values: int
    indices: int
    rows: int


Function: TypeAlias = Callable[[list[Any], list[Any], list[Any]], tuple[list[Any], list[Any]]]


class Signature(NamedTuple):
    """A pure function, and what it is given.

    Attributes:
        function: `function(arrays, present, numbers)` returns the lists `arrays` and `numbers`,
            with new values in some places. `present` has a bool for each optional array.
        arrays: The arrays.
        numbers: The type and the owner of each Python number.
        exchange: How to reach the processes that hold the other parts of the arrays.
        may_retry: Called when a trace has failed. It says whether another could end differently.
        sparse: The arrays that are sparse.
    """

    function: Function
    arrays: list[Input]
    numbers: list[tuple[type, int]]
    exchange: Exchange | None = None
    may_retry: Callable[[], bool] = bool
    sparse: Sequence[Sparse] = ()


class DoesNotFit(Untraceable):
    """A new value has another type, shape or dtype than the one that it would replace."""


def trace(
    signature: Signature,
    arrays: list[Any],
    numbers: list[float],
    outcomes: tuple[bool, ...],
    journal: Journal | None = None,
    graph_type: type[Graph] = Graph,
) -> Trace:
    """Trace the step that these values take. Its first guards are known to give `outcomes`."""
    for _ in range(_MOST_RETRIES):
        try:
            return _trace(signature, arrays, numbers, outcomes, journal, graph_type)
        except Untraceable as error:
            is_final = isinstance(error, DoesNotFit) or isinstance(error.__cause__, Impure)
            if is_final or not signature.may_retry():
                raise
        if journal:
            journal.rewind()
    return _trace(signature, arrays, numbers, outcomes, journal, graph_type)


def _trace(
    signature: Signature,
    arrays: list[Any],
    numbers: list[float],
    outcomes: tuple[bool, ...],
    journal: Journal | None,
    graph_type: type[Graph],
) -> Trace:
    graph_type = ListingGraph if signature.sparse else graph_type
    graph = (GuessingGraph if signature.exchange else graph_type)(outcomes, LOWERINGS)
    if journal and not signature.exchange:  # What is computed from guesses is not kept.
        graph.journal = journal
    registers: list[Node] = []

    def register(kind: type, owner: int, value: Any) -> Node:
        node = graph.node("register", (), None, NUMBER_DTYPES[kind], None, len(registers))
        registers.append(graph.known(node, kind(value), owner))
        return node

    for (kind, owner), number in zip(signature.numbers, numbers, strict=True):
        register(kind, owner, number)
    inputs: dict[Node, Buffer] = {}
    for position, (spec, array) in enumerate(zip(signature.arrays, arrays, strict=True)):
        presence = register(bool, spec.owner, array is not None).detail if spec.optional else None
        node = graph.node("buffer", (), spec.shape, spec.dtype, spec.place, position)
        inputs[node] = Buffer(spec.shape, spec.dtype, spec.writable, presence)
        graph.known(node, absent(node) if array is None or spec.part else array, spec.owner)
    presence_flags, nodes, expanded = registers[len(numbers) :], list(inputs), {}
    for values, indices, rows in signature.sparse:
        assert isinstance(graph, ListingGraph)
        pair, given = (nodes[indices], nodes[values]), arrays[indices]
        length = register(int, pair[0].owner, 0 if given is None else len(given))
        inputs |= {node: inputs[node]._replace(length=length.detail) for node in pair}
        listing = Listing(*pair, length, registers[inputs[pair[1]].presence or 0])
        expanded[values], expanded[indices] = graph.expand(listing, rows)

    # A signal's error could leave a context manager unfinished, and the watcher set.
    watcher, token = call_watcher.get(), current_graph.set(graph)
    try:
        operands = [expanded.get(i) or operations.as_operand(graph, x) for i, x in enumerate(nodes)]
        for node in operands:
            exactness.fits_register(graph, node)
        call_watcher.set(functools.partial(watch_call, graph))
        new_arrays, new_numbers = signature.function(
            [Tracer(graph, node).read_only() for node in operands],
            [Tracer(graph, node) for node in presence_flags],
            [Tracer(graph, node) for node in registers[: len(numbers)]],
        )
        stores = [
            Output(target, _storable(graph, target, new))
            for target, new in zip(
                (*inputs, *registers[: len(numbers)]), (*new_arrays, *new_numbers), strict=True
            )
            if (target.shape or ())[:1] != (ANY,)
        ]
        graph.finish()
    except MemoryError:
        raise
    except Exception as error:
        if isinstance(error, DoesNotFit) and not graph.refusal:
            raise
        first = graph.refusal or error
        raise Untraceable(_explain(first)) from first
    finally:
        call_watcher.set(watcher)
        current_graph.reset(token)
    stores = [store for store in stores if store.value is not store.target]
    stores = graph.narrowed(stores) if isinstance(graph, ListingGraph) else stores
    whole = Trace(graph, inputs, len(registers), stores)
    if signature.exchange is None:
        return whole
    pairs = zip(inputs, signature.arrays, strict=True)
    return narrow(whole, {node: spec.part for node, spec in pairs if spec.part}, signature.exchange)


def absent(node: Node) -> Any:
    """Return the zeros that stand for a missing array, in no more memory than one."""
    assert node.place is not None
    shape = tuple(0 if length == ANY else length for length in node.shape or ())
    return node.place.xp.broadcast_to(node.place.zeros((), node.dtype), shape)


def _storable(graph: Graph, target: Node, new: Any) -> Node:
    value = to_node(graph, new)
    if target.shape is None:
        if value.place is not None or value.dtype != target.dtype:
            raise DoesNotFit
        # Registers are overwritten one by one, so another's old value is copied beforehand.
        moved = value.op == "register" and value is not target
        return graph.node("astype", (value,), None, value.dtype, None) if moved else value
    if value.place is None and target.shape == () and target.dtype != BOOL:
        value = to_node(graph, Tracer(graph, value).astype(target.dtype))
    value = operations.as_array(graph, value, target.place)
    if (value.shape, value.dtype, value.place) != (target.shape, target.dtype, target.place):
        raise DoesNotFit
    if value is not target and not operations.is_storable(value.dtype):
        return to_node(graph, apply("copy", Tracer(graph, value)))
    return value


def _explain(error: Exception) -> str:
    """Say what went wrong, and at which line of the rule."""
    if isinstance(error, Impure):
        return str(error)
    package = Path(__file__).parents[2]
    frames = traceback.extract_tb(error.__traceback__)
    in_rule = [
        frame for frame in frames if not Path(frame.filename).is_relative_to(package / "fusion")
    ]
    by_user = [
        frame
        for frame in in_rule
        if not Path(frame.filename).is_relative_to(package) and "-packages" not in frame.filename
    ]
    what = str(error) if isinstance(error, Untraceable) else f"{type(error).__name__}: {error}"
    if not in_rule:
        return what
    frame = (by_user or in_rule)[-1]
    return f"{what}, at {frame.filename}:{frame.lineno}" + (
        f" ({frame.line})" if frame.line else ""
    )
