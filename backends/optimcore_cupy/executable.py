"""A program as launches on the current stream. Each segment begins with one small upload."""

import cupy
import numpy as np

from optimcore.arrays import readable, upload
from optimcore.fusion import ArrayPass, Program
from optimcore_cupy import kernels
from optimcore_cupy.binder import Binder
from optimcore_cupy.launches import ArrayLaunches, ScalarLaunch


class CupyExecutable:
    """As `optimcore.fusion.Executable`."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._binder = Binder(program)
        self.bind = self._binder.bind
        imports = [register for segment in program.segments for register in segment.imports]
        self._imports = np.array(imports, np.int64)
        self._scalars = np.ones(len(imports) + 1)
        uploaded = {
            register: i for i, register in enumerate([*imports, None], 2 * len(program.buffers))
        }

        def locate(register: int | None) -> int:
            return uploaded[register] if register is None or register in uploaded else ~register

        with program.device:
            self._own = cupy.empty(len(program.registers), np.float64)
            self._segments = [
                [
                    ArrayLaunches(work, locate)
                    if isinstance(work, ArrayPass)
                    else ScalarLaunch(work, locate)
                    for work in segment.passes
                ]
                for segment in program.segments
            ]
            sources = (s for segment in self._segments for work in segment for s in work.sources)
            self._code = kernels.raw_kernels(sources, program.device.id)

    def run(self, segment: int) -> int:
        """As `Executable.run`."""
        registers, exports = self._program.registers, self._program.segments[segment].exports
        self._scalars[:-1] = registers[self._imports]
        with self._program.device:
            step = upload(self._binder.table(self._scalars.view(np.int64)))
            for work in self._segments[segment]:
                work.run(self._code, self._binder, step, self._own)
            if exports:
                registers[exports] = readable(self._own)[exports]
        return 0

    def source(self) -> str:
        """As `Executable.source`."""
        used = (kernel for source in self._code for kernel in source.kernels)
        storing = filter(kernels.has_elementwise_form, used)
        return "\n\n".join(
            [
                f"// RawKernels, over tables of tensors\n{kernels.module_text(list(self._code))}",
                *(
                    f"// ElementwiseKernel, for a strided parameter\n"
                    f"{kernels.elementwise_operation(kernel)}"
                    for kernel in storing
                ),
            ]
        )


class CupyBackend:
    """As `optimcore.fusion.Backend`."""

    def describe(self) -> str:
        """As `Backend.describe`."""
        return f"cupy (CUDA kernels, CuPy {cupy.__version__})"

    def compile(self, program: Program) -> CupyExecutable:
        """As `Backend.compile`."""
        return CupyExecutable(program)
