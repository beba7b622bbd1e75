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
    """

    uniform: list[int]
    varying: list[int]
    reloaded: list[int]
    spilled: list[int]
    stores: list[tuple[int, int]]
    maxima: list[int]


def whole(kernel: Kernel) -> Stage:
    """Return the only stage of a kernel that is not run by blocks."""
    every = list(range(len(kernel.operations)))
    return Stage([], every, [], [], list(kernel.stores), [])


def stages(kernel: Kernel) -> list[Stage]:
    """Return the stages. Each value waits until it is needed, and the last makes all stores."""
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

    made = [Stage([], [], [], [], [], []) for _ in range(max(earliest) + 1)]
    roots: list[list[int]] = [[] for _ in made]
    for position, (name, _, args) in enumerate(kernel.operations):
        if name == "block_max":
            made[earliest[args[0]]].maxima.append(position)
            roots[earliest[args[0]]].append(args[0])
        elif position in uniform:
            made[earliest[position]].uniform.append(position)
    made[-1].stores.extend(store for store in kernel.stores if kernel.spans[store[0]] != BLOCK)
    roots[-1] += [position for _, position in (*made[-1].stores, *kernel.reductions)]

    home: dict[int, Stage] = {}
    for stage, pending in zip(made, roots, strict=True):
        while pending:
            position = pending.pop()
            if position in uniform:
                continue
            if kernel.operations[position].name == "bitcast":  # It is free, and a spill is not.
                stage.varying.append(position)
                pending += kernel.operations[position].inputs
            elif position not in home:
                home[position] = stage
                stage.varying.append(position)
                pending += kernel.operations[position].inputs
            elif home[position] is not stage and position not in stage.reloaded:
                stage.reloaded.append(position)
                if position not in home[position].spilled:
                    home[position].spilled.append(position)
        stage.varying.sort()
    return made
