"""Run plans: bind the arrays, follow the guards to the right plan, and call between segments."""

import contextlib
import itertools
import weakref
from array import array
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from optimcore.arrays.control import CheckFailed, call_watcher
from optimcore.arrays.interrupts import interruptible, uninterrupted
from optimcore.arrays.memory import HOST, collector_paused
from optimcore.fusion.calling import Caller, Values
from optimcore.fusion.plan.calls import Calls
from optimcore.fusion.plan.planner import Assignment, Launch, Plan, Step, make_plan
from optimcore.fusion.registry import backend_for
from optimcore.fusion.trace import repeating, tracing
from optimcore.fusion.trace.graph import Graph, Node, Untraceable
from optimcore.fusion.trace.journal import Journal

MOST_PLANS = 16
_TRIES = range(2 * MOST_PLANS)


class Memory(Protocol):
    """The state that a step updates: the last arrays of a signature, and its first numbers.

    A plan points `numbers` at its own registers, so that no step has to copy them in or out.
    """

    arrays: list[Any]
    numbers: NDArray[np.float64]


class CompiledPlan:
    """A plan, and the code that its back ends made of it. It keeps no state's arrays alive."""

    def __init__(
        self, graph: Graph, plan: Plan, input_count: int, state_count: int, argument_count: int
    ) -> None:
        self.outcomes = tuple(graph.outcomes)
        self.has_effects = bool(graph.effects)
        self.plan = plan
        self.executables = {
            place: backend_for(place.library).compile(program)
            for place, program in plan.programs.items()
        }
        self.binders = [
            self.executables[place].bind
            for place, program in plan.programs.items()
            if any(program.buffers[:input_count])
        ]
        self.registers = plan.programs[HOST].registers
        self.numbers = self.registers[:state_count]
        self.arguments: Any = self.registers[state_count : state_count + argument_count].data
        self.bound_to: Callable[[], Memory | None] = lambda: None

        steps = (*plan.decide, *plan.commit)
        self._caller = Caller(plan)
        self._vectors = {x: (x.place or HOST).empty(x.shape or (), x.dtype) for x in plan.vectors}
        for step in steps:
            if isinstance(step, Launch) and plan.vectors.issuperset(step.temporaries):
                self._bind(step, {})
                step.temporaries = []
        last_use = {node: position for position, step in enumerate(steps) for node in _uses(step)}
        self._expiring: list[list[Any]] = [[] for _ in steps]
        for node, position in last_use.items():
            self._expiring[position].append(node)
        only = steps[0] if len(steps) == 1 else None
        self.is_one_call = isinstance(only, Launch) and only.place is HOST and not only.temporaries
        self.run_on_host = self.executables[HOST].run

    @np.errstate(all="ignore")  # Library calls are as quiet as kernels.
    def run(self, inputs: list[Any], journal: Journal | None) -> int:
        """Run every step. Return 0, or the register of a guard that failed."""
        values: Values = {node: current() for node, current in self.plan.captured.items()}
        for step, expiring in zip(self.plan.decide, self._expiring, strict=False):
            if isinstance(step, Calls):
                self._caller.run(step, values, inputs, journal)
            elif isinstance(step, Launch):
                held = self._bind(step, values)
                if failed := self.executables[step.place].run(step.segment):
                    return failed
                del held
            for node in expiring:
                values.pop(node, None)

        held = [self._bind(step, values) for step in self.plan.commit if isinstance(step, Launch)]
        if len(self.plan.commit) == 1:
            return self._commit(values, inputs)
        with uninterrupted():
            return self._commit(values, inputs)

    def _commit(self, values: Values, inputs: list[Any]) -> int:
        for step in self.plan.commit:
            if isinstance(step, Assignment):
                inputs[step.target.detail][...] = values[step.value]
            elif isinstance(step, Launch) and (
                failed := self.executables[step.place].run(step.segment)
            ):
                return failed
        return 0

    def _bind(self, launch: Launch, values: Values) -> list[Any]:
        if not launch.temporaries:
            return []
        for node in launch.temporaries:
            if node in self._vectors:
                values[node] = self._vectors[node]
            elif node not in values:
                self._caller.allocate(node, values)
        arrays = [values[node] for node in launch.temporaries]
        bind = self.executables[launch.place].bind
        copied: set[int] = set()
        # Mostly views of a parameter or of state, which the commit would change under a kernel.
        while refused := set(bind(launch.first_buffer, arrays)):
            if refused <= copied:
                raise Untraceable("a call gave an array of another shape or dtype than before")
            for position in refused - copied:
                arrays[position] = launch.place.copy(arrays[position])
            copied |= refused
        return arrays


def _uses(step: Step) -> Sequence[Node | tuple[Node, ...]]:
    if isinstance(step, Calls):
        return [*step.columns, *(arg for member in step.members for arg in member.node.args)]
    return step.temporaries if isinstance(step, Launch) else [step.value]


class FusedStep:
    """A pure function, run in place by plans that are traced as its branches are met.

    With `kinds`, it traces one parameter of each, until it meets what cannot be repeated.
    """

    def __init__(self, signature: tracing.Signature, kinds: repeating.Kinds | None = None) -> None:
        self.signature, self.kinds = signature, kinds
        self.traces = 0
        self.plans: list[CompiledPlan] = []
        self.current: CompiledPlan | None = None
        self._unfinished: Journal | None = None  # That of a step whose arrays were refused.

    @collector_paused
    def plan_for(
        self,
        arrays: list[Any],
        numbers: Sequence[float],
        memory: Memory,
        outcomes: tuple[bool, ...] = (),
        journal: Journal | None = None,
    ) -> CompiledPlan:
        """Return a plan whose first guards expect `outcomes`, tracing it if there is none."""
        for plan in self.plans:
            if plan.outcomes[: len(outcomes)] == outcomes:
                return plan
        if len(self.plans) == MOST_PLANS:
            raise Untraceable(
                f"its branches need more than {MOST_PLANS} plans; use optimcore.cond or xp.where "
                "in place of an if on each parameter's own values"
            )
        given = arrays + memory.arrays, [*memory.numbers.tolist(), *numbers]
        counts = len(given[0]), len(memory.numbers), len(numbers)
        with interruptible():
            kinds, plans, made = self.kinds, self.plans, None
            if kinds:
                with contextlib.suppress(Untraceable):
                    made = repeating.plan(self.signature, kinds, *given, outcomes)
            if made is None:
                if kinds:  # A full trace numbers its guards in another way, so it starts afresh.
                    kinds, plans, outcomes = None, [], ()
                traced = tracing.trace(self.signature, *given, outcomes, journal)
                made = traced.graph, make_plan(traced)
                del traced
            plan = CompiledPlan(*made, *counts)
            del made
            current = self.current if kinds is self.kinds else self.current and plan
            self.kinds, self.plans, self.current = kinds, [*plans, plan], current
            self.traces += 1
        return plan

    def run(self, arrays: list[Any], numbers: "array[float]", memory: Memory) -> Sequence[int]:
        """Take the step, or change nothing and return the positions of the arrays in its way.

        `arrays` and `numbers` are the signature's, less those of `memory`. Only the first call
        needs arrays that are known to be right.
        """
        plan, journal = self.current, self._unfinished
        try:
            if plan is None:
                journal = _begin(journal)
                plan = self.plan_for(arrays, numbers, memory, (), journal)
            for _ in _TRIES:
                self.current = plan
                resumes = memory.numbers is not plan.numbers
                is_stale = resumes and plan.bound_to() is not memory
                bound = arrays + memory.arrays if is_stale else arrays
                for bind in plan.binders:
                    if refused := bind(0, bound):
                        others = (other(0, bound) for other in plan.binders if other is not bind)
                        refused = _before(len(arrays), [*refused, *itertools.chain(*others)])
                        self._unfinished = journal
                        return refused
                if resumes:
                    plan.numbers[:] = memory.numbers
                    plan.bound_to, memory.numbers = weakref.ref(memory), plan.numbers
                plan.arguments[:] = numbers
                self._unfinished = None
                if plan.is_one_call:
                    failed = plan.run_on_host(0)
                else:
                    journal = _begin(journal) if plan.has_effects else journal
                    failed = plan.run(arrays + memory.arrays, journal)
                if not failed:
                    return ()
                if failed == plan.plan.check:
                    raise CheckFailed
                position = plan.plan.guards.index(failed)
                outcomes = (*plan.outcomes[:position], not plan.outcomes[position])
                journal = _begin(journal)
                plan = self.plan_for(arrays, numbers, memory, outcomes, journal)
            raise Untraceable("its branches depend on something outside its arguments")
        except Untraceable as error:
            error.journal, self._unfinished = journal, None
            raise


def _begin(journal: Journal | None) -> Journal | None:
    """Return the journal for another try at a step. Ranks must make their calls together."""
    if journal is None:
        return None if call_watcher.get() else Journal()
    journal.rewind()
    return journal


def _before(state_start: int, refused: list[int]) -> list[int]:
    """Return the refusals that a caller can mend, which those of the state are not."""
    if min(refused) >= state_start:
        raise Untraceable("the state holds an array that the back end cannot use")
    return [position for position in refused if position < state_start]
