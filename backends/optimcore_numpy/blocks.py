"""Cut a kernel into stages: loops over one block, each of which needs the maxima of the last."""

from typing import NamedTuple

from optimcore.fusion import BLOCK, Kernel


class Stage(NamedTuple):
    """One loop over some elements. All positions are those of the kernel's operations.

    Attributes:
        uniform: What is computed once before it, since all elements of a block share it.
        varying: What it computes for each element.
        reloaded: What it reads from the stack, where an earlier stage left it.
        spilled: What it leaves there.
        stores: Its part of the kernel's, as `(stream, position)`.
        maxima: The `block_max` operations that it finds.
        reductions: Which of the kernel's it takes part in, by their order.
    """

    uniform: list[int]
    varying: list[int]
    reloaded: list[int]
    spilled: list[int]
    stores: list[tuple[int, int]]
    maxima: list[int]
    reductions: list[int]


def whole(kernel: Kernel) -> Stage:
    """Return the only stage of a kernel that is not run by blocks."""
    every = list(range(len(kernel.operations)))
    return Stage([], every, [], [], list(kernel.stores), [], list(range(len(kernel.reductions))))


def stages(kernel: Kernel) -> list[Stage]:
    """Return the stages. The first makes all loads; anything else waits until it is needed."""
    earliest: list[int] = []
    uniform: set[int] = set()
    for position, operation in enumerate(kernel.operations):
        name, inputs = operation.name, operation.inputs
        earliest.append(max((earliest[x] for x in inputs), default=0) + (name == "block_max"))
        if name == "load":
            is_uniform = kernel.spans[operation.args[0]] == BLOCK
        else:
            is_uniform = name == "block_max" or (name != "index" and uniform.issuperset(inputs))
        if is_uniform:
            uniform.add(position)

    made = [Stage([], [], [], [], [], [], []) for _ in range(max(earliest) + 1)]
    roots: list[list[int]] = [[] for _ in made]
    for position, (name, _, args) in enumerate(kernel.operations):
        if name == "block_max":
            made[earliest[args[0]]].maxima.append(position)
            roots[earliest[args[0]]].append(args[0])
        elif position in uniform:
            made[earliest[position]].uniform.append(position)
        elif name == "load":
            roots[0].append(position)
    for stream, position in kernel.stores:
        if kernel.spans[stream] != BLOCK:
            made[earliest[position]].stores.append((stream, position))
            roots[earliest[position]].append(position)
    for nth, (_, position) in enumerate(kernel.reductions):
        made[earliest[position]].reductions.append(nth)
        roots[earliest[position]].append(position)

    home: dict[int, Stage] = {}
    for stage, pending in zip(made, roots, strict=True):
        while pending:
            position = pending.pop()
            if position in uniform:
                continue
            if position not in home:
                home[position] = stage
                stage.varying.append(position)
                pending += kernel.operations[position].inputs
            elif home[position] is not stage and position not in stage.reloaded:
                stage.reloaded.append(position)
                if position not in home[position].spilled:
                    home[position].spilled.append(position)
        stage.varying.sort()
    return made
