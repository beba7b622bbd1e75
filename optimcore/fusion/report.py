"""What a plan costs, in figures and in words."""

import math
from collections import Counter
from typing import NamedTuple

from optimcore.fusion.plan.calls import Calls
from optimcore.fusion.plan.planner import Launch, Plan
from optimcore.fusion.protocol import ArrayPass, Program
from optimcore.fusion.registry import backend_for
from optimcore.fusion.runtime import CompiledPlan


class Cost(NamedTuple):
    """What a plan does, apart from its check.

    Attributes:
        passes: Each pass, with the bytes that it moves for an element.
        calls: The library calls, by name. A batch counts once.
        guards: The number of branches taken.
        check_bytes: The bytes for an element that the check adds.
    """

    passes: list[tuple[ArrayPass, float]]
    calls: dict[str, int]
    guards: int
    check_bytes: float

    @property
    def bytes_per_element(self) -> float:
        """The traffic of all passes."""
        return math.fsum(traffic for _, traffic in self.passes)


def cost(plan: Plan, elements: int) -> Cost:
    """Measure a plan, with traffic given for each of the parameters' `elements`."""
    steps = (*plan.decide, *plan.commit)
    passes, check_bytes = [], 0.0
    for step in steps:
        if isinstance(step, Launch):
            program = plan.programs[step.place]
            for work in program.segments[step.segment].passes:
                if isinstance(work, ArrayPass):
                    own = _without(plan.for_check, work)
                    traffic, total = (
                        _bytes_moved(x, program) / max(elements, 1) for x in (own, work)
                    )
                    passes += [(own, traffic)] if own.rows and not _only_fills(own) else []
                    check_bytes += total - traffic
    calls = Counter(x.members[0].node.detail.name for x in steps if isinstance(x, Calls))
    return Cost(passes, dict(calls), plan.branches, check_bytes)


def _only_fills(work: ArrayPass) -> bool:
    """Whether it only writes scalars into 0-d arrays, and so is no sweep over memory."""
    return all(
        not kernel.loaded and row.shape == () for kernel, rows in work.rows.items() for row in rows
    )


def _without(results: set[int], work: ArrayPass) -> ArrayPass:
    """Drop the rows that only reduce into these registers."""
    rows = {
        kernel: [
            row
            for row in rows
            if kernel.stores or kernel.spans or not results.issuperset(row.results)
        ]
        for kernel, rows in work.rows.items()
    }
    return ArrayPass({kernel: kept for kernel, kept in rows.items() if kept})


def describe(compiled: CompiledPlan, elements: int, source: bool) -> str:
    """Say what a step does."""
    plan = compiled.plan
    passes, calls, guards, check_bytes = measured = cost(plan, elements)
    places = [place for place, program in plan.programs.items() if any(program.buffers)]
    lines = [
        f"fused on {' and '.join(backend_for(place.library).describe() for place in places)}",
        f"{_count(len(passes), 'pass')}, {_bytes(measured.bytes_per_element)}",
        *(f"  pass {i}: {_summary(work)}, {_bytes(x)}" for i, (work, x) in enumerate(passes, 1)),
    ]
    if calls:
        made = ", ".join(f"{name} x{count}" for name, count in calls.items())
        lines.append(f"calls between the passes, whose traffic is not counted: {made}")
    if guards:
        lines.append(f"this plan holds under {_count(guards, 'guard')}")
    if plan.check is not None:
        is_listed = any(x and x.length for x in plan.programs[places[0]].buffers)
        added = "one more read of the gradients" if check_bytes else "no more reading"
        added += " but for the listed rows" * (is_listed and not check_bytes)
        lines.append(f"check_finite: {added}")
    if source:
        lines += [executable.source() for executable in compiled.executables.values()]
    return "\n".join(lines)


def _bytes_moved(work: ArrayPass, program: Program) -> int:
    total = 0
    for kernel, rows in work.rows.items():
        streams = () if kernel.listed else (*kernel.loaded, *kernel.stored)
        for buffer in (program.buffers[row.buffers[stream]] for row in rows for stream in streams):
            assert buffer is not None
            total += math.prod(buffer.shape) * buffer.dtype.itemsize
    return total


def _summary(work: ArrayPass) -> str:
    verbs = []
    if any(kernel.reductions or kernel.axis_reductions for kernel in work.rows):
        verbs.append("reduces")
    if any(kernel.stores for kernel in work.rows):
        verbs.append("writes")
    rows = sum(map(len, work.rows.values()))
    text = f"{' and '.join(verbs)}, {_count(len(work.rows), 'kernel')} over {_count(rows, 'row')}"
    listed = sum(len(rows) for kernel, rows in work.rows.items() if kernel.listed)
    return f"{text} ({listed} only where listed, and not counted)" if listed else text


def _bytes(traffic: float) -> str:
    return f"{round(traffic, 1):g} bytes per element"


def _count(count: int, noun: str) -> str:
    return f"{count} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")
