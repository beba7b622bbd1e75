"""The functions that a segment calls: kernels on arrays and on scalars, folds and guards."""

from optimcore.fusion import Kernel
from optimcore_numpy import tables
from optimcore_numpy.expressions import (
    convert,
    evaluate,
)
from optimcore_numpy.ir import Function, Module
from optimcore_numpy.jit import Target
from optimcore_numpy.loops import REDUCTIONS, Loop, load_scalars


def write_array_kernel(module: Module, target: Target, kernel: Kernel) -> Function:
    """`kernel(streams, task)`: the first is an array of addresses."""
    f = module.function(f"kernel{len(module.functions)}", 2)
    Loop(f, target, kernel).write()
    return f


def write_scalar_kernel(module: Module, target: Target, kernel: Kernel) -> Function:
    """A command whose table has the addresses of a result and its operands on each line."""
    f = module.function(f"scalars{len(module.functions)}", 1)
    command = tables.Command(f.args[0])
    table, width = command.table, 8 * len(kernel.operations)
    for line in f.range(table, table + command.count * width, width):
        values, last = load_scalars(f, kernel, target, line + 8), len(kernel.operations) - 1
        evaluate(f, target, kernel, range(last + 1), values)
        f.store(f.load(line), convert(values[last], kernel.operations[-1].dtype, "float64", target))
    return f


def write_fold(module: Module, target: Target, reduction: str) -> Function:
    """A command that combines the tasks' partial results, in an order that no thread affects."""
    f = module.function(f"fold_{reduction}", 1)
    command = tables.Command(f.args[0])
    start, combine = REDUCTIONS[reduction]
    for index in f.range(0, command.count):
        fold = tables.Fold(command.table, index)
        result, words = f.variable(fold.result), f.variable(1)
        with f.when(fold.length != 0):
            result.set(tables.View(fold.result).address)
            words.set(fold.length)
        for offset in f.range(0, words * 8, 8):
            total = f.variable(f.constant(start, "double"))
            for partial in f.range(fold.first, fold.end, fold.stride):
                total.set(combine(total.get(), f.load(partial + offset, "double")))
            f.store(result + offset, total)
    return f


def write_guards(module: Module, target: Target) -> Function:
    """A command whose table has a register's address and number on each line."""
    f = module.function("guards", 1)
    command = tables.Command(f.args[0])
    for line in f.range(command.table, command.table + command.count * 16, 16):
        with f.when(f.load(f.load(line), "double") == 0.0):
            f.leave(f.load(line + 8))
    return f
