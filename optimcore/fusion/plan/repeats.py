"""Expand the plan of one parameter of each kind into the plan of them all.

Each register and buffer of the small plan is shared, or is one representative's. What is computed
from a representative's is its own too, and is repeated for each member of its kind. Only a fold
makes a shared value of these; anything else that would is refused.
"""

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from optimcore.arrays.memory import HOST
from optimcore.fusion.plan.passes import scalar_kernel
from optimcore.fusion.plan.planner import Launch, Plan, Step
from optimcore.fusion.protocol import ArrayPass, Buffer, Row, ScalarBatch, ScalarPass
from optimcore.fusion.trace.graph import SHARED, Node, Untraceable

FOLD = "fold "
"""Starts the name of a scalar operation that joins the operands of all members, in pairs."""

Indices: TypeAlias = NDArray[np.int64]


class Copies(NamedTuple):
    """What a register or buffer becomes: one index for each member of its owner's kind."""

    owner: int
    indices: Indices


def copies_of(every: list[int], members: dict[int, Indices]) -> list[Copies]:
    """Given the owner of every input, return what each input of the small plan becomes.

    All members of a kind have their inputs in the same order.
    """
    few = [owner for owner in every if owner in members]
    order = np.argsort(every, kind="stable")
    in_order = np.array(every)[order]
    starts = {owner: np.searchsorted(in_order, kind) for owner, kind in members.items()}
    ranks = {owner: itertools.count() for owner in members}
    return [Copies(owner, order[starts[owner] + next(ranks[owner])]) for owner in few]


class Expansion:
    """Repeats one plan.

    Args:
        members: The positions of each representative's kind. `SHARED` is its own only member.
        registers: What the input registers become.
        buffers: What the input buffers become.
        inputs: All input buffers.
    """

    def __init__(
        self,
        members: dict[int, Indices],
        registers: list[Copies],
        buffers: list[Copies],
        inputs: list[Buffer],
    ) -> None:
        self.members, self.inputs = members, inputs
        self.registers, self.buffers = dict(enumerate(registers)), dict(enumerate(buffers))
        self.register_count = sum(len(copies.indices) for copies in registers)
        self.constants: list[int] = []
        self.twins: dict[Node, tuple[int, list[Node]]] = {}  # Each temporary's owner and copies.
        self.origins: list[int] = []  # For each temporary's buffer, that of the small plan.

    def of(self, plan: Plan) -> Plan:
        """Return the whole plan."""
        done: dict[Any, list[Any]] = {}
        steps: list[Step] = []
        for step in (*plan.decide, *plan.commit):
            if not isinstance(step, Launch):
                raise Untraceable("the plan has work for Python")
            work = plan.programs[step.place].segments[step.segment].passes
            self.unbound = dict(enumerate(step.temporaries, step.first_buffer))
            self.launch = Launch(step.place, step.segment, len(self.inputs) + len(self.origins))
            done[step.place, step.segment] = list(map(self._pass, work))
            steps.append(self.launch)
        registers = np.zeros(self.register_count)
        registers[self._all(self.constants)] = plan.programs[HOST].registers[self.constants]
        programs = {
            place: program._replace(
                buffers=[
                    *(self.inputs if program.buffers[0] else [None] * len(self.inputs)),
                    *(program.buffers[origin] for origin in self.origins),
                ],
                registers=registers,
                segments=[
                    segment._replace(
                        passes=done[place, position],
                        imports=self._all(segment.imports),
                        exports=self._all(segment.exports),
                    )
                    for position, segment in enumerate(program.segments)
                ],
            )
            for place, program in plan.programs.items()
        }
        return plan._replace(
            decide=steps[: len(plan.decide)],
            commit=steps[len(plan.decide) :],
            programs=programs,
            guards=self._all(plan.guards),
            check=None if plan.check is None else self._all([plan.check])[0],
            for_check=set(self._all(plan.for_check)),
            vectors={x for node in plan.vectors & self.twins.keys() for x in self.twins[node][1]},
        )

    def _all(self, registers: Iterable[int]) -> list[int]:
        return [i for register in registers for i in self.registers[register].indices.tolist()]

    def _fresh(self, count: int) -> Indices:
        self.register_count += count
        return np.arange(self.register_count - count, self.register_count)

    def _read(self, register: int) -> Copies:
        if register not in self.registers:  # Nothing has written it.
            self.constants.append(register)
            return self._write(register, SHARED)
        return self.registers[register]

    def _write(self, register: int, owner: int) -> Copies:
        if register not in self.registers:
            self.registers[register] = Copies(owner, self._fresh(len(self.members[owner])))
        if self.registers[register].owner != owner:
            raise Untraceable("a parameter's value is stored in the shared state")
        return self.registers[register]

    def _buffer(self, buffer: int, writer: int = SHARED) -> Copies:
        """Return what a buffer becomes. A temporary belongs to the owner of its first row."""
        if buffer not in self.buffers:
            node = self.unbound[buffer]
            if node not in self.twins:
                self.twins[node] = writer, [_twin(node) for _ in self.members[writer]]
            owner, twins = self.twins[node]
            first = len(self.inputs) + len(self.origins)
            self.buffers[buffer] = Copies(owner, np.arange(first, first + len(twins)))
            self.launch.temporaries += twins
            self.origins += [buffer] * len(twins)
        return self.buffers[buffer]

    def _table(self, owner: int, columns: Sequence[Copies]) -> Indices:
        table = np.empty((len(self.members[owner]), len(columns)), np.int64)
        for position, column in enumerate(columns):
            table[:, position] = column.indices
        return table

    def _pass(self, work: ArrayPass | ScalarPass) -> ArrayPass | ScalarPass:
        if isinstance(work, ScalarPass):
            batches = [made for batch in work.batches for made in self._batches(batch)]
            if _owner(map(self._read, work.guards)) != SHARED:
                raise Untraceable("a guard is one parameter's own")
            return ScalarPass(batches, tuple(self._all(work.guards)))
        rows = {}
        for kernel, few in work.rows.items():
            written = kernel.stored + [stream for _, _, stream in kernel.axis_reductions]
            # In the order of the parameters, which is mostly that of their memory.
            found = [pair for row in few for pair in self._rows(row, written)]
            rows[kernel] = [row for _, row in sorted(found, key=operator.itemgetter(0))]
        return ArrayPass(rows)

    def _rows(self, row: Row, written: list[int]) -> Iterator[tuple[int, Row]]:
        known = (x for x in row.buffers if x in self.buffers or self.unbound[x] in self.twins)
        read = list(map(self._buffer, known))
        scalars = list(map(self._read, row.scalars))
        when = [] if row.when is None else [self._read(row.when)]
        owner = _owner([*read, *scalars, *when])
        buffers = [self._buffer(buffer, owner) for buffer in row.buffers]
        if any(buffers[stream].owner != owner for stream in written):
            raise Untraceable("a parameter's value is stored in the shared state")
        results = [self._write(register, owner) for register in row.results]
        lines = (map(tuple, self._table(owner, x).tolist()) for x in (buffers, scalars, results))
        whens = self._table(owner, when).ravel().tolist() or itertools.repeat(None)
        rows = map(Row, itertools.repeat(row.shape), *lines, whens)
        return zip(self.members[owner].tolist(), rows, strict=True)

    def _batches(self, batch: ScalarBatch) -> Iterator[ScalarBatch]:
        name, dtype, _ = batch.kernel.operations[-1]
        tables = []
        for result, *given in batch.registers.tolist():
            operands = list(map(self._read, given))
            if name.startswith(FOLD):
                yield from self._fold(name.removeprefix(FOLD), np.dtype(dtype), result, operands)
            else:
                owner = _owner([*operands, self.registers.get(result, operands[0])])
                tables.append(self._table(owner, [self._write(result, owner), *operands]))
        if tables:
            yield ScalarBatch(batch.kernel, np.concatenate(tables))

    def _fold(
        self, name: str, dtype: np.dtype[Any], result: int, operands: list[Copies]
    ) -> Iterator[ScalarBatch]:
        """Pair the terms as `in_pairs` would have, so that a sum rounds as in a full trace."""
        positions = np.concatenate([self.members[operand.owner] for operand in operands])
        terms = np.concatenate([operand.indices for operand in operands])
        terms = terms[np.argsort(positions, kind="stable")]
        while pairs := len(terms) // 2:
            joined = self._fresh(pairs)
            lines = np.column_stack([joined, terms[: 2 * pairs].reshape(pairs, 2)])
            yield ScalarBatch(scalar_kernel(name, dtype, dtype, dtype), lines)
            terms = np.concatenate([joined, terms[2 * pairs :]])
        self.registers[result] = Copies(SHARED, terms)


def _twin(node: Node) -> Node:
    """Return another temporary like `node`, with what is needed to allocate it."""
    twin = Node()
    twin.op, twin.shape, twin.dtype, twin.place = node.op, node.shape, node.dtype, node.place
    return twin


def _owner(used: Iterable[Copies]) -> int:
    owners = {copies.owner for copies in used} - {SHARED}
    if len(owners) > 1:
        raise Untraceable("one formula mixes several parameters")
    return owners.pop() if owners else SHARED
