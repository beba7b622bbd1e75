"""Check CuPy arrays and record where they are. Kernels check nothing themselves."""

import math
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from optimcore.arrays import extent, is_broadcast
from optimcore.fusion import Buffer, Program


def _contiguous_strides(buffer: Buffer) -> tuple[int, ...]:
    shape = buffer.shape
    return tuple(math.prod(shape[axis + 1 :]) * buffer.dtype.itemsize for axis in range(len(shape)))


class Binder:
    """The arrays that are bound now, as addresses: it keeps no gradient alive.

    Attributes:
        addresses: Each buffer's first element, or 0 if it is absent.
        strided: The strides and the extent of each buffer that is not contiguous.
    """

    def __init__(self, program: Program) -> None:
        self._buffers, self._registers = program.buffers, program.registers
        self._device = program.device.id
        self._expected = [b and (b.shape, b.dtype, _contiguous_strides(b)) for b in program.buffers]

        def column(values: Any) -> Any:
            return np.array(
                [values(buffer) if buffer else 0 for buffer in program.buffers], np.int64
            )

        self._sizes = column(lambda buffer: math.prod(buffer.shape) * buffer.dtype.itemsize)
        self._misalignment = column(lambda buffer: buffer.dtype.itemsize - 1)
        self._is_exclusive = column(lambda buffer: buffer.exclusive).astype(bool)
        self._presence = column(lambda buffer: buffer.presence or 0)
        self._optional = np.flatnonzero(column(lambda buffer: buffer.presence is not None))
        self.addresses = np.zeros(len(program.buffers), np.int64)
        self.strided: dict[int, tuple[tuple[int, ...], int, int]] = {}

    def bind(self, first: int, arrays: list[Any]) -> Sequence[int]:
        """As `Executable.bind`."""
        end = first + len(arrays)
        self.strided = {i: layout for i, layout in self.strided.items() if not first <= i < end}
        refused: list[int] = []
        absent: list[int] = []
        addresses = []
        for index, array in enumerate(arrays, first):
            address = 0
            if type(array) is cupy.ndarray and array.data.device_id in (self._device, -1):
                if (array.shape, array.dtype, array.strides) == self._expected[index] or (
                    self._take_strided(index, array)
                ):
                    address = array.data.ptr
                elif self._buffers[index]:
                    refused.append(index)
            elif buffer := self._buffers[index]:
                (absent if array is None and buffer.presence is not None else refused).append(index)
            addresses.append(address)
        self.addresses[first:end] = addresses
        optional = self._optional[(first <= self._optional) & (self._optional < end)]
        self._registers[self._presence[optional]] = 1
        self._registers[self._presence[absent]] = 0
        unusable = self._overlapping() | (self.addresses & self._misalignment != 0)
        unusable[refused] = True
        return [int(position) for position in np.flatnonzero(unusable[first:end])]

    def _take_strided(self, index: int, array: Any) -> bool:
        buffer = self._buffers[index]
        if buffer is None or (array.shape, array.dtype) != (buffer.shape, buffer.dtype):
            return False
        if array.flags.c_contiguous or (span := extent(array)) is None:
            return True
        if any(stride % array.itemsize for stride in array.strides):
            return False
        self.strided[index] = (array.strides, *span)
        return not (buffer.exclusive and is_broadcast(array))

    def _overlapping(self) -> Any:
        """Flag the arrays whose extent crosses that of a parameter or of state."""
        lows, highs = self.addresses.copy(), self.addresses + self._sizes
        for index, (_, low, high) in self.strided.items():
            lows[index], highs[index] = low, high
        has_memory = (self.addresses != 0) & (self._sizes != 0)
        exclusive = np.flatnonzero(has_memory & self._is_exclusive)
        # Extents that start before this one's end, less those that end by its start, cross it.
        crossing = np.searchsorted(np.sort(lows[exclusive]), highs)
        crossing -= np.searchsorted(np.sort(highs[exclusive]), lows, side="right")
        return has_memory & (crossing > self._is_exclusive)

    def table(self, tail: Any) -> Any:
        """Return the words that `Stream` reads, with `tail` between the buffers and the layouts."""
        heads = np.zeros((len(self.addresses), 2), np.int64)
        heads[:, 0] = self.addresses
        layouts: list[int] = []
        for index, (strides, _, _) in self.strided.items():
            buffer = self._buffers[index]
            assert buffer is not None
            heads[index, 1] = heads.size + len(tail) + len(layouts)
            layouts.append(len(strides))
            for length, stride in zip(buffer.shape[::-1], strides[::-1], strict=True):
                layouts += length, stride // buffer.dtype.itemsize
        return np.concatenate([heads.ravel(), tail, np.array(layouts, np.int64)])

    def view(self, index: int, dtype: str) -> Any:
        """Return a bound buffer as an array of `dtype`, which has the same size."""
        buffer, address = self._buffers[index], int(self.addresses[index])
        assert buffer is not None
        if not address:
            return np.zeros((), dtype)[()]
        whole = (_contiguous_strides(buffer), address, address + int(self._sizes[index]))
        strides, low, high = self.strided.get(index, whole)
        memory = cupy.cuda.UnownedMemory(low, high - low, None, self._device)
        pointer = cupy.cuda.MemoryPointer(memory, address - low)
        return cupy.ndarray(buffer.shape, dtype, pointer, strides)
