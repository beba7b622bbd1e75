"""A program as tables of commands, so that each of its segments is one native call."""

import ctypes
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from optimcore.arrays import get_num_threads
from optimcore.fusion import ArrayPass, Program, ScalarPass
from optimcore_numpy import binder, driver, jit, kernels, listing, tables
from optimcore_numpy.jit import Compiler, Recipe
from optimcore_numpy.pool import pool
from optimcore_numpy.sweeps import Sweep


def recipes(program: Program) -> Iterator[Recipe]:
    """Yield every function that `program` needs."""
    yield (binder.write_bind,)
    yield (driver.write_segment,)
    for segment in program.segments:
        for work in segment.passes:
            if isinstance(work, ArrayPass):
                yield (driver.write_sweep,)
                for kernel in work.rows:
                    yield kernels.write_array_kernel, kernel
                    if kernel.listed:
                        yield listing.write_lister, kernel.listed
                    for name, *_ in (*kernel.reductions, *kernel.axis_reductions):
                        yield kernels.write_fold, name
            else:
                yield from ((kernels.write_scalar_kernel, batch.kernel) for batch in work.batches)
                if work.guards:
                    yield (kernels.write_guards,)


class NumpyExecutable:
    """As `optimcore.fusion.Executable`."""

    def __init__(self, program: Program, compiler: Compiler) -> None:
        self._program, self._compiler = program, compiler
        self._code = compiler.addresses(recipes(program))
        self._binder = binder.Binder(program, compiler)
        self.bind = self._binder.bind
        self._sweeps: list[Sweep] = []
        self._tables: list[NDArray[Any]] = []  # The commands hold only their addresses.
        self._segments = []
        for segment in program.segments:
            commands = [command for work in segment.passes for command in self._commands(work)]
            self._tables.append(np.array([*commands, (0, 0, 0)], tables.Command.dtype))
            self._segments.append(ctypes.c_int64(tables.address(self._tables[-1])))
        self._most_threads = max((sweep.most_threads for sweep in self._sweeps), default=1)
        self._threads = 1
        # Taking the GIL back from a busy thread can cost far more than a small step.
        prototype = ctypes.CFUNCTYPE if self._most_threads > 1 else ctypes.PYFUNCTYPE
        self._run = prototype(ctypes.c_int64, ctypes.c_int64)(self._code[driver.write_segment,])

    def _commands(self, work: ArrayPass | ScalarPass) -> Iterator[tuple[int, int, int]]:
        def command(recipe: Recipe, table: NDArray[Any]) -> tuple[int, int, int]:
            self._tables.append(table)
            return self._code[recipe], tables.address(table), len(np.atleast_1d(table))

        registers = tables.address(self._program.registers)
        if isinstance(work, ArrayPass):
            sweep = Sweep(work, self._program, tables.address(self._binder.views), self._code)
            self._sweeps.append(sweep)
            yield command((driver.write_sweep,), sweep.record)
            for name, table in sweep.folds.items():
                yield command((kernels.write_fold, name), table)
            return
        for kernel, lines in work.batches:
            yield command((kernels.write_scalar_kernel, kernel), registers + 8 * lines)
        if work.guards:
            guards = np.array([(registers + 8 * guard, guard) for guard in work.guards], np.int64)
            yield command((kernels.write_guards,), guards)

    def run(self, segment: int) -> int:
        """As `Executable.run`."""
        if self._most_threads > 1:
            threads = pool.grow(min(get_num_threads(), self._most_threads))
            if threads != self._threads:
                self._threads = 0
                for sweep in self._sweeps:
                    sweep.use_threads(threads)
                self._threads = threads
        return self._run(self._segments[segment])  # type: ignore[no-any-return]

    def source(self) -> str:
        """As `Executable.source`."""
        loops = [recipe for recipe in self._code if recipe[0] is kernels.write_array_kernel]
        return "\n\n".join(self._compiler.source(*recipe) for recipe in loops)


class NumpyBackend:
    """As `optimcore.fusion.Backend`."""

    def describe(self) -> str:
        """As `Backend.describe`."""
        target = jit.host()
        threads = get_num_threads()
        return f"numpy (LLVM for {target.cpu}, {8 * target.vector_bytes}-bit vectors, " + (
            f"up to {threads} threads)" if threads > 1 else "1 thread)"
        )

    def compile(self, program: Program) -> NumpyExecutable:
        """As `Backend.compile`."""
        return NumpyExecutable(program, jit.compiler_for(jit.host()))
