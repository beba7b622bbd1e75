"""Describe a plan in words."""

import math
from collections import Counter

from optimcore.fusion.plan.planner import Launch, PythonCall
from optimcore.fusion.protocol import ArrayPass, Program
from optimcore.fusion.registry import backend_for
from optimcore.fusion.runtime import CompiledPlan


def describe(compiled: CompiledPlan, elements: int, source: bool) -> str:
    """Say what a step does, with traffic given for each of the parameters' `elements`."""
    plan = compiled.plan
    lines: list[str] = []
    calls: Counter[str] = Counter()
    total = 0.0
    for step in (*plan.decide, *plan.commit):
        if isinstance(step, PythonCall):
            calls[step.node.detail.name] += 1
        elif isinstance(step, Launch):
            program = plan.programs[step.place]
            for work in program.segments[step.segment].passes:
                if isinstance(work, ArrayPass):
                    traffic = _bytes_moved(work, program) / max(elements, 1)
                    total += traffic
                    lines.append(f"  pass {len(lines) + 1}: {_summary(work)}, {_bytes(traffic)}")
    places = [place for place, program in plan.programs.items() if any(program.buffers)]
    backends = " and ".join(backend_for(place.library).describe() for place in places)
    lines = [f"fused on {backends}", f"{_count(len(lines), 'pass')}, {_bytes(total)}", *lines]
    if calls:
        made = ", ".join(f"{name} x{count}" for name, count in calls.items())
        lines.append(f"calls between the passes, whose traffic is not counted: {made}")
    if plan.guards:
        lines.append(f"this plan holds under {_count(len(plan.guards), 'guard')}")
    if source:
        lines += [executable.source() for executable in compiled.executables.values()]
    return "\n".join(lines)


def _bytes_moved(work: ArrayPass, program: Program) -> int:
    total = 0
    for kernel, rows in work.rows.items():
        streams = (*kernel.loaded, *kernel.stored)
        for buffer in (program.buffers[row.buffers[stream]] for row in rows for stream in streams):
            assert buffer is not None
            total += math.prod(buffer.shape) * buffer.dtype.itemsize
    return total


def _summary(work: ArrayPass) -> str:
    verbs = []
    if any(kernel.reductions for kernel in work.rows):
        verbs.append("reduces")
    if any(kernel.stores for kernel in work.rows):
        verbs.append("writes")
    rows = sum(map(len, work.rows.values()))
    return f"{' and '.join(verbs)}, {_count(len(work.rows), 'kernel')} over {_count(rows, 'row')}"


def _bytes(traffic: float) -> str:
    return f"{round(traffic, 1):g} bytes per element"


def _count(count: int, noun: str) -> str:
    return f"{count} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")
