"""What a back end is given, and what it must do."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

OUTER = "outer"
"""The span of a stream that has one element for each line of a row."""

INNER = "inner"
"""The span of a stream that has one element for each column."""

BLOCK = "block"
"""The span of a stream that has one element for each `BLOCK_SIZE` of a row's, in C order."""

ANY = -1
"""The first length of a buffer that has an entry for each listed row of a sparse gradient."""


class Buffer(NamedTuple):
    """What an array must be, to be bound.

    Attributes:
        shape: Its shape.
        dtype: Its NumPy dtype.
        exclusive: It is a parameter or state. It must be writable, and no other bound array may
            overlap it.
        presence: For a gradient, the register that binding sets to 1, or to 0 if it is `None`. An
            absent gradient reads as zeros.
        length: If its shape starts with `ANY`, the register that binding sets to the array's first
            length, or to 0 if it is `None`. Such an array must be contiguous.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    exclusive: bool = False
    presence: int | None = None
    length: int | None = None


class Operation(NamedTuple):
    """One value of a kernel.

    Attributes:
        name: `load` (an element of stream `args[0]`), `scalar` (scalar operand `args[0]`, converted
            from float64), `literal` (the integer `args[0]`), `index` (the element's position in C
            order), `bitcast` (between float32 and int32), `block_max` (the largest int32 in the
            element's block), `astype`, `where`, or an elementwise function of the array API.
        dtype: The name of the result's dtype. float16, bfloat16 and uint8 are only loaded,
            selected, converted and stored; uint8 only to and from int32.
        args: Positions of earlier operations. Arithmetic operands all have one dtype.
    """

    name: str
    dtype: str
    args: tuple[int, ...]

    @property
    def inputs(self) -> tuple[int, ...]:
        """The operations that it is computed from."""
        return () if self.name in ("load", "scalar", "literal") else self.args


class Kernel(NamedTuple):
    """What to compute for each element, whatever the shape. Equal kernels can share their code.

    Attributes:
        operations: The values, in an order in which they can be computed.
        streams: The dtype of each array operand.
        stores: `(stream, operation)` pairs, to be written after all of an element's loads.
        reductions: `("sum" | "max" | "min", operation)` pairs, over float64 values. NaN propagates.
        spans: If the kernel needs a row's lines or blocks: for each stream, `OUTER`, `INNER`,
            `BLOCK`, or `""` for one that has all elements. The first three are contiguous. Of them
            only `BLOCK` is stored to, and with a value that all elements of a block share.
        axis_reductions: `(name, operation, stream)`: as `reductions`, but into each element of a
            float64 stream whose span is `OUTER` or `INNER`. A kernel that has some has no
            `block_max`, and stores to no `BLOCK`.
        listed: If the kernel visits only listed rows: for each stream, whether it holds just those,
            in the order of the list. Such a kernel has no spans. If it reduces, it stores nothing,
            and all its streams are of that kind.
        rough: The positions among `reductions` of those that need only float32's precision,
            though float64's range.
    """

    operations: tuple[Operation, ...]
    streams: tuple[str, ...] = ()
    stores: tuple[tuple[int, int], ...] = ()
    reductions: tuple[tuple[str, int], ...] = ()
    spans: tuple[str, ...] = ()
    axis_reductions: tuple[tuple[str, int, int], ...] = ()
    listed: tuple[bool, ...] = ()
    rough: tuple[int, ...] = ()

    @property
    def loaded(self) -> list[int]:
        """The streams that are read."""
        loads = (operation.args[0] for operation in self.operations if operation.name == "load")
        return list(dict.fromkeys(loads))

    @property
    def stored(self) -> list[int]:
        """The streams that are written."""
        return [stream for stream, _ in self.stores]

    @property
    def in_blocks(self) -> bool:
        """Whether to go through a row block by block. Any other kernel with spans goes by lines."""
        has_blocks = BLOCK in self.spans or any(x.name == "block_max" for x in self.operations)
        return has_blocks and not self.axis_reductions

    @property
    def anys(self) -> dict[int, int]:
        """The reductions that are the maximum of a boolean, each with that boolean's position.

        A back end may compute these with a logical or, which is cheaper.
        """
        return {
            index: operation.args[0]
            for index, (name, position) in enumerate(self.reductions)
            if name == "max" and (operation := self.operations[position]).name == "astype"
            if self.operations[operation.args[0]].dtype == "bool"
        }

    @property
    def squares(self) -> dict[int, int]:
        """The rough reductions that sum the squares of a float32, each with that value's position.

        A back end may add these up in float32 wherever nothing leaves its range.
        """
        found = {}
        for index in self.rough:
            name, _, args = self.operations[self.reductions[index][1]]
            if name == "multiply" and (wide := self.operations[args[0]]).name == "astype":
                found[index] = wide.args[0]
        return found


class Row(NamedTuple):
    """One use of a kernel, on arrays of one shape, but for axes of length 1 and for spans.

    Attributes:
        shape: That shape.
        buffers: The buffer of each stream.
        scalars: The register of each scalar operand.
        results: The register that receives each reduction.
        when: A register; where it holds 0 the row is skipped, and its results may be anything.
        listing: If the kernel is `listed`, a buffer of distinct int64 indices into the first axis,
            which are known to be in range, and the register of their number.
    """

    shape: tuple[int, ...]
    buffers: tuple[int, ...]
    scalars: tuple[int, ...]
    results: tuple[int, ...]
    when: int | None
    listing: tuple[int, int] | None = None

    @property
    def inner(self) -> int:
        """The length of a line: that of the last axis whose length is not 1."""
        return next((length for length in reversed(self.shape) if length != 1), 1)

    @property
    def outer(self) -> int:
        """The number of lines."""
        return math.prod(self.shape) // self.inner


class ArrayPass(NamedTuple):
    """One sweep over memory. Its rows are independent, and may run in any order."""

    rows: dict[Kernel, list[Row]]


class ScalarBatch(NamedTuple):
    """Independent uses of one scalar kernel, whose result is its last operation.

    Attributes:
        kernel: A kernel without streams.
        registers: One line for each use: the result's register, then those of the operands.
    """

    kernel: Kernel
    registers: NDArray[np.int64]


class ScalarPass(NamedTuple):
    """Batches to run in order, then registers that must not hold 0. Only the host has `guards`."""

    batches: list[ScalarBatch]
    guards: tuple[int, ...] = ()


class Segment(NamedTuple):
    """Passes that run in order with no Python between them.

    Attributes:
        passes: The work.
        imports: Registers that it reads and whose values are on the host.
        exports: Registers that it computes and whose values must be on the host afterwards.
    """

    passes: list[ArrayPass | ScalarPass]
    imports: list[int]
    exports: list[int]


class Program(NamedTuple):
    """The part of a plan that falls to one device.

    Attributes:
        buffers: Every array of the plan, with `None` for those on other devices.
        segments: The work, which the runtime starts one segment at a time.
        registers: The host's copy of every scalar, as float64. The array is never reallocated.
        device: The array library's own device object.
    """

    buffers: list[Buffer | None]
    segments: list[Segment]
    registers: NDArray[np.float64]
    device: Any


class Executable(Protocol):
    """A compiled program."""

    def bind(self, first: int, arrays: list[Any]) -> Sequence[int]:
        """Check `arrays` and take them as the buffers from `first` on.

        Return the positions in `arrays` of those that cannot be used as they are. `arrays` may hold
        any objects at all. The caller keeps them alive, and runs nothing until all are accepted.
        One refusal may hide another, which the next call reports.
        """

    def run(self, segment: int) -> int:
        """Run a segment. Return 0, or the register of the first guard that failed."""

    def source(self) -> str:
        """Return the generated code, for people to read."""


class Backend(Protocol):
    """What an entry point in the group `optimcore.backends.v2` names, under its library's name."""

    def describe(self) -> str:
        """Return one line for `explain`."""

    def compile(self, program: Program) -> Executable:
        """Generate code for `program`."""
