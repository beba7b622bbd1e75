"""Turn a graph into a plan: first decide, writing only scratch, then commit everything."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from optimcore.arrays.memory import HOST, Place
from optimcore.fusion.plan import calls, passes, riders
from optimcore.fusion.plan.calls import Calls, PythonCall
from optimcore.fusion.plan.passes import Output
from optimcore.fusion.plan.stages import ARRAYS, Stages, Time
from optimcore.fusion.protocol import ArrayPass, Buffer, Program, ScalarBatch, ScalarPass, Segment
from optimcore.fusion.trace import operations
from optimcore.fusion.trace.dtypes import FLOAT
from optimcore.fusion.trace.graph import FOR_CHECK, IN_MEMORY, REDUCTIONS, Graph, Node, ancestors


class Trace(NamedTuple):
    """A traced step.

    Attributes:
        graph: Its nodes and guards.
        inputs: The array inputs, which are the first buffers, and what is asked of each.
        registers: The number of scalar inputs, which are the first registers.
        stores: New values for some of the inputs, both arrays and scalars.
    """

    graph: Graph
    inputs: dict[Node, Buffer]
    registers: int
    stores: list[Output]


@dataclass
class Launch:
    """A step of a plan: bind `temporaries` from `first_buffer` on, and run a segment."""

    place: Place
    segment: int
    first_buffer: int
    temporaries: list[Node] = field(default_factory=list)


class Assignment(NamedTuple):
    """A step of a plan: have the library store an array of a dtype that kernels lack."""

    target: Node
    value: Node


Step = Launch | Calls | Assignment


class Plan(NamedTuple):
    """All that a step does.

    Attributes:
        decide: Steps that change nothing outside the plan. They may fail a guard.
        commit: The other steps. The first may begin by deciding, too.
        programs: The work of each device.
        register_of: Where the scalars are that calls take and give.
        captured: For each array that the rule made or closed over, a function that returns it.
        guards: The register of each guard, in the order in which they were traced.
        branches: How many of them are branches of the step.
        check: The register of the guard that is a check, if there is one.
        for_check: The registers of the reductions that only the check needs.
        vectors: The temporaries that only broadcasts and reductions along axes use. They are
            small, so a plan may keep them.
        written: The temporaries in which kernels leave elementwise values.
    """

    decide: list[Step]
    commit: list[Step]
    programs: dict[Place, Program]
    register_of: dict[Node, int]
    captured: dict[Node, Callable[[], Any]]
    guards: list[int]
    branches: int
    check: int | None
    for_check: set[int]
    vectors: set[Node]
    written: set[Node]


def make_plan(trace: Trace) -> Plan:
    """Plan a traced step."""
    return _Planner(trace).plan()


def _source(graph: Graph, captured: Node) -> Callable[[], Any]:
    if callable(captured.detail):
        return captured.detail  # type: ignore[no-any-return]
    constant = graph.evaluate(captured)
    return lambda: constant


class _Planner:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        graph = trace.graph
        roots = [*graph.guards, *graph.effects, *(value for _, value in trace.stores)]
        self.nodes = ancestors(roots)
        self.stages = Stages(self.nodes, calls.conditions(self.nodes, roots), graph.predicates)
        self.riders = riders.find(
            self.nodes,
            [*graph.guards, *graph.effects],
            trace.stores,
            lambda x: x.shape is None or x.op in IN_MEMORY or x in self.stages.stored_in,
        )
        self.steps: list[Step] = []
        self.buffers = [(node.place, buffer) for node, buffer in trace.inputs.items()]
        self.segments: dict[Place, list[Segment]] = {HOST: []}
        self.segments.update({node.place or HOST: [] for node in trace.inputs})
        self.registers: dict[Node, int] = {}
        self.temporaries: dict[Node, int] = {}
        self.read_at: dict[Place, set[Node]] = defaultdict(set)
        self.computed_in: dict[Node, Segment] = {}
        for node in self.nodes:
            if node.op == "register":
                self.registers[node] = node.detail
        self.register_count = trace.registers

    def plan(self) -> Plan:
        ready, late = self.stages.ready, self.riders.late
        last_round = max((time[0] for node, time in ready.items() if node not in late), default=0)
        work = self._work_by_time(last_round)
        for time, place in sorted(work, key=lambda key: key[0]):
            if time[1] == ARRAYS:
                if time[0] == last_round:
                    break
                self._add_arrays(place, time[0], work[time, place])
            elif work[time, place][0].op == "call":
                self._add_calls(work[time, place])
            else:
                self._add_scalars(place, work[time, place])
        commit_from = self._add_commit(last_round)

        registers = np.zeros(self.register_count)
        graph = self.trace.graph
        for node, register in self.registers.items():
            if node.op == "constant":
                registers[register] = graph.evaluate(node)
        programs = {
            place: Program(
                [buffer if home == place else None for home, buffer in self.buffers],
                segments,
                registers,
                place.device,
            )
            for place, segments in self.segments.items()
        }
        members = (x for step in self.steps if isinstance(step, Calls) for x in step.members)
        numbers = [number for member in members for number in member.numbers]
        guards = [self.registers[guard.args[0]] for guard in graph.guards]
        return Plan(
            self.steps[:commit_from],
            self.steps[commit_from:],
            programs,
            {node: self.registers[node] for node in numbers},
            {node: _source(graph, node) for node in self.nodes if node.op == "captured"},
            guards,
            len(guards) - graph.requirements - (graph.check_at is not None),
            None if graph.check_at is None else guards[graph.check_at],
            {register for node, register in self.registers.items() if node.detail is FOR_CHECK},
            self._vectors(),
            set(self.stages.stored_in),
        )

    def _vectors(self) -> set[Node]:
        vectors = {node for node in self.nodes if node.op == "reduce"}
        vectors |= {node.args[0] for node in self.nodes if node.op == "broadcast"}
        return vectors - {arg for node in self.nodes if node.op == "call" for arg in node.args}

    def _work_by_time(self, last_round: int) -> dict[tuple[Time, Place], list[Any]]:
        work: dict[tuple[Time, Place], list[Any]] = defaultdict(list)
        stages = self.stages
        self.results: dict[Node, list[Node]] = defaultdict(list)
        for node in self.nodes:
            time = stages.ready[node]
            if node in self.riders.late:
                continue
            if node.op == "result":
                self.results[node.args[0]].append(node)
            elif node.op in REDUCTIONS or node.op == "reduce":
                work[(time[0] - 1, ARRAYS), stages.site[node]].append(Output(node, node.args[0]))
            elif node in stages.stored_in:
                work[(time[0], ARRAYS), node.place or HOST].append(Output(node, node))
            elif node.op == "call" or (node.shape is None and node.args):
                work[time, stages.site.get(node, HOST)].append(node)
        return work

    def _segment(self, place: Place) -> Segment:
        """Return the segment that takes the next pass at `place`, starting one if need be."""
        segments = self.segments.setdefault(place, [])
        last = self.steps[-1] if self.steps else None
        if not isinstance(last, Launch) or last.place != place:
            self.steps.append(Launch(place, len(segments), len(self.buffers)))
            segments.append(Segment([], [], []))
            self.temporaries = {}
        return segments[-1]

    def _register(self, node: Node) -> int:
        if node not in self.registers:
            self.registers[node] = self.register_count
            self.register_count += 1
        return self.registers[node]

    def _reader(self, place: Place, segment: Segment | None) -> Callable[[Node], int]:
        """Return a function that gives a scalar's register, and has its value sent to `place`."""
        if len(self.segments) == 1:
            return self._register
        seen = self.read_at[place]

        def read(node: Node) -> int:
            register = self._register(node)
            site = self.stages.site[node]
            if site == place:
                if segment is not None:
                    self.computed_in.setdefault(node, segment)
            elif node not in seen:
                seen.add(node)
                if site != HOST:
                    self.computed_in[node].exports.append(register)
                if segment is not None:
                    segment.imports.append(register)
            return register

        return read

    def _buffer(self, node: Node) -> int:
        if node.op == "buffer":
            return int(node.detail)
        if node not in self.temporaries:
            launch = self.steps[-1]
            assert isinstance(launch, Launch) and node.shape is not None
            launch.temporaries.append(node)
            self.temporaries[node] = len(self.buffers)
            self.buffers.append((node.place, Buffer(node.shape, node.dtype)))
        return self.temporaries[node]

    def _add_arrays(self, place: Place, round: int, outputs: list[Output]) -> None:
        stored_in = self.stages.stored_in

        def in_memory(node: Node) -> bool:
            return node.op in IN_MEMORY or stored_in.get(node, round) < round

        segment = self._segment(place)
        made: ArrayPass = passes.array_pass(
            outputs, in_memory, self._buffer, self._reader(place, segment), self.riders.reductions
        )
        segment.passes.append(made)

    def _add_scalars(self, place: Place, nodes: list[Node]) -> None:
        segment = self._segment(place)
        register = self._reader(place, segment)
        batches = passes.scalar_batches([node for node in nodes if node.op != "guard"], register)
        guards = tuple(register(node.args[0]) for node in nodes if node.op == "guard")
        segment.passes.append(ScalarPass(batches, guards))

    def _add_calls(self, nodes: list[Node]) -> None:
        register = self._reader(HOST, None)
        members = [PythonCall(x, self.results[x], self.stages.conditions[x]) for x in nodes]
        for member in members:
            for number in member.numbers:
                register(number)
        self.steps += calls.batches(members)

    def _add_late_scalars(self) -> None:
        """Add the scalar work on what the commit pass has reduced."""
        work, stages = defaultdict(list), self.stages
        for node in self.nodes:
            if node in self.riders.late and node.shape is None and node.op not in REDUCTIONS:
                work[stages.ready[node], stages.site[node]].append(node)
        for time, place in sorted(work, key=lambda key: key[0]):
            self._add_scalars(place, work[time, place])

    def _add_commit(self, round: int) -> int:
        """Add every store, and return the position of the first step that makes one."""
        arrays: dict[Place, list[Output]] = defaultdict(list)
        late: dict[Place, list[Output]] = defaultdict(list)
        assignments, numbers = [], []
        for store in self.trace.stores:
            if store.target.shape is None:
                numbers.append(store)
            elif operations.is_storable(store.target.dtype):
                by_place = late if store.value in self.riders.late else arrays
                by_place[store.target.place or HOST].append(store)
            else:
                assignments.append(Assignment(*store))
        for node in self.riders.reductions:
            arrays[self.stages.site[node]].append(Output(node, node.args[0]))
        first = len(self.steps)
        for place in sorted(arrays, key=lambda place: place == HOST):
            self._add_arrays(place, round, arrays[place])
            first = min(first, len(self.steps) - 1)
        self._add_late_scalars()
        for place, stores in late.items():
            self._add_arrays(place, round, stores)
        self.steps += assignments
        if numbers:
            register = self._reader(HOST, None)
            lines = np.array([(target.detail, register(value)) for target, value in numbers])
            copies = ScalarBatch(passes.scalar_kernel("astype", FLOAT, FLOAT), lines)
            self._segment(HOST).passes.append(ScalarPass([copies]))
            first = min(first, len(self.steps) - 1)
        return first
