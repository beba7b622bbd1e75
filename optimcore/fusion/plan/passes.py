"""Group the work of one pass into kernels, so that tensors with one formula share their code."""

import functools
from collections import defaultdict
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

import numpy as np

from optimcore.arrays.bits import block_count
from optimcore.arrays.namespace import dtype_name
from optimcore.fusion.protocol import ANY, BLOCK, ArrayPass, Kernel, Operation, Row, ScalarBatch
from optimcore.fusion.trace.graph import ROUGH, Node, Untraceable, ancestors
from optimcore.fusion.trace.operations import literal

_MOST_STREAMS = 60


class Output(NamedTuple):
    """Something that an array pass produces: `value` is stored to, or reduced into, `target`."""

    target: Node
    value: Node


def scalar_batches(nodes: list[Node], register: Callable[[Node], int]) -> list[ScalarBatch]:
    """Batch scalars, given in order, by their depth and their operation."""
    depth: dict[Node, int] = {}
    lines: dict[tuple[Any, ...], list[list[int]]] = defaultdict(list)
    for node in nodes:
        depth[node] = 1 + max([depth.get(arg, 0) for arg in node.args])
        form = (depth[node], node.op, node.dtype, *[arg.dtype for arg in node.args])
        lines[form].append([register(node), *map(register, node.args)])
    return [
        ScalarBatch(scalar_kernel(*form[1:]), np.array(lines[form], np.int64))
        for form in sorted(lines, key=lambda form: form[0])
    ]


@functools.cache
def scalar_kernel(op: str, dtype: np.dtype, *operands: np.dtype) -> Kernel:
    """Return the kernel of one scalar operation."""
    loads = [Operation("scalar", operand.name, (i,)) for i, operand in enumerate(operands)]
    return Kernel((*loads, Operation(op, dtype.name, tuple(range(len(operands))))))


def array_pass(
    outputs: list[Output],
    in_memory: Callable[[Node], bool],
    buffer: Callable[[Node], int],
    register: Callable[[Node], int],
    used_if: Mapping[Node, Node | None],
) -> ArrayPass:
    """Make rows of the outputs that touch the same arrays, and group the rows by kernel.

    `used_if` has, for some reductions, a scalar without which the result is not used.
    """

    def is_operand(node: Node) -> bool:
        return node.shape is None or in_memory(node)

    rows: dict[Kernel, list[Row]] = defaultdict(list)
    for cluster in clusters(outputs, is_operand):
        when, cluster = _skipping(cluster, used_if)
        shape, listing = cluster[0].value.shape or (), None
        if all(value.op == "listed" for _, value in cluster):
            _, indices, length = cluster[0].value.args
            listing = buffer(indices), register(length)
            cluster = [Output(target, value.args[0]) for target, value in cluster]
        kernel, streams, scalars, in_blocks = _kernel(cluster, is_operand)
        listed = tuple([stream.shape[:1] == (ANY,) for stream in streams])  # type: ignore[index]
        if listing:
            kernel = kernel._replace(listed=listed)
        elif any(listed):
            raise Untraceable("a value of some rows would have to be stored whole")
        if len(streams) > _MOST_STREAMS:
            raise Untraceable(f"one formula mixes more than {_MOST_STREAMS} arrays")
        results = [register(target) for target, _ in cluster if target.shape is None]
        rows[kernel].append(
            Row(
                in_blocks or shape,
                tuple(map(buffer, streams)),
                tuple(map(register, scalars)),
                tuple(results),
                None if when is None else register(when),
                listing,
            )
        )
    return ArrayPass(dict(rows))


def clusters(
    outputs: list[Output], is_operand: Callable[[Node], bool], among: Container[Node] | None = None
) -> list[list[Output]]:
    """Join outputs that share an array: it is then read once, and before it is overwritten.

    With `among`, only those arrays count.
    """
    parent = list(range(len(outputs)))

    def root(position: int) -> int:
        while parent[position] != position:
            parent[position] = position = parent[parent[position]]
        return position

    # A row has one shape and one list. What outputs that differ in those share, none writes.
    first_users: dict[Any, dict[Node, int]] = defaultdict(dict)
    for position, (target, value) in enumerate(outputs):
        first_user = first_users[(value.args[1], value.shape) if value.op == "listed" else None]
        pending = [value, target] if target.op == "buffer" else [value]
        while pending:
            node = pending.pop()
            # What many tensors may have in common, and none writes, is no reason to join them.
            if node.shape is None or node.op in ("fill", "captured", "broadcast", "index"):
                continue
            if among is not None and node not in among:
                continue
            if node in first_user:
                parent[root(position)] = root(first_user[node])
            else:
                first_user[node] = position
                if not is_operand(node):
                    pending += node.args
    joined = defaultdict(list)
    for position, output in enumerate(outputs):
        joined[root(position)].append(output)
    return list(joined.values())


def _skipping(
    cluster: list[Output], used_if: Mapping[Node, Node | None]
) -> tuple[Node | None, list[Output]]:
    """Return a scalar without which the outputs change nothing, and what is left to compute."""
    if (when := _common_condition(cluster, used_if)) is None:
        return None, cluster
    chosen = [Output(x, value if x in used_if else value.args[1]) for x, value in cluster]
    # What a call refreshes now and then rests more often than its parameter does.
    inner = _common_condition(chosen, {})
    if inner and all(value.args[1].op == "result" for _, value in chosen):
        return inner, cluster
    return when, chosen


def _common_condition(cluster: list[Output], used_if: Mapping[Node, Node | None]) -> Node | None:
    """Find the scalar `c`, if each output is `x = where(c, ..., x)`, or is used only under `c`."""
    conditions = {
        value.args[0] if value.op == "where" and value.args[2] is target else used_if.get(target)
        for target, value in cluster
    }
    condition = conditions.pop()
    return condition if not conditions and condition and condition.shape is None else None


def _kernel(
    cluster: list[Output], is_operand: Callable[[Node], bool]
) -> tuple[Kernel, list[Node], list[Node], tuple[int, ...] | None]:
    """Return the kernel, its streams and scalars, and any shape that it cuts into blocks."""
    operations: list[Operation] = []
    position: dict[Node, int] = {}
    streams: dict[tuple[Node, str], int] = {}
    scalars: list[Node] = []

    def emit(node: Node, name: str, args: tuple[int, ...]) -> None:
        position[node] = len(operations)
        operations.append(Operation(name, dtype_name(node.dtype), args))

    def stream(node: Node, span: str = "") -> int:
        if in_blocks and not span and node.shape == (block_count(in_blocks),):
            span = BLOCK
        return streams.setdefault((node, span), len(streams))

    def is_leaf(node: Node) -> bool:
        return is_operand(node) or node.op == "broadcast"

    def use(node: Node) -> int:
        # Number operands by first use, not node index, so equal formulas give equal kernels.
        if node not in position:
            if node.shape is None:
                emit(node, "scalar", (len(scalars),))
                scalars.append(node)
            elif is_operand(node):
                emit(node, "load", (stream(node),))
            elif node.op == "broadcast":
                emit(node, "load", (stream(node.args[0], node.detail),))
            else:
                position[node] = use(node.args[0])
        return position[node]

    def argument(node: Node, arg: Node) -> int:
        if (value := literal(node, arg)) is None:
            return use(arg)
        operations.append(Operation("literal", dtype_name(arg.dtype), (value,)))
        return len(operations) - 1

    inner = [x for x in ancestors([value for _, value in cluster], is_leaf) if not is_leaf(x)]
    cut = (x if x.op == "spread" else x.args[0] for x in inner if x.op in ("spread", "block_max"))
    in_blocks = next((node.shape for node in cut), None)
    for node in inner:
        if node.op not in ("fill", "reshape", "spread"):
            emit(node, node.op, tuple(argument(node, arg) for arg in node.args))
    values = [use(value) for _, value in cluster]
    stores, reductions, along = [], [], []
    for (target, _), value in zip(cluster, values, strict=True):
        if target.shape is None:
            reductions.append((target.op, value))
        elif target.op == "reduce":
            along.append((target.detail[0], value, stream(target, target.detail[1])))
        else:
            stores.append((stream(target), value))
    nodes, spans = [node for node, _ in streams], tuple(span for _, span in streams)
    dtypes = tuple(dtype_name(node.dtype) for node in nodes)
    if along and any(node.op == "block_max" for node in inner):
        raise Untraceable("one formula reduces both blocks and lines")
    lines = (spans, tuple(along)) if any(spans) or in_blocks else ()
    kernel = Kernel(tuple(operations), dtypes, tuple(stores), tuple(reductions), *lines)
    totals = (target for target, _ in cluster if target.shape is None)
    kernel = kernel._replace(rough=tuple(i for i, x in enumerate(totals) if x.detail is ROUGH))
    return kernel, nodes, scalars, in_blocks
