"""Check CuPy arrays and record where they are. Kernels check nothing themselves."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from optimcore.arrays import Layout, extent, is_broadcast, overlapping, refuse_capture
from optimcore.fusion import Program


def _contiguous_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape)))


class Binder:
    """The arrays that are bound now, as addresses: it keeps no gradient alive.

    Attributes:
        addresses: Each buffer's first element, or 0 if it is absent.
        strided: The strides and the extent of each buffer that is not contiguous.
    """

    def __init__(self, program: Program) -> None:
        self._buffers, self._registers = program.buffers, program.registers
        self._device = program.device
        strides = functools.cache(_contiguous_strides)
        self._expected = [
            (b.shape, b.dtype, strides(b.shape, b.dtype.itemsize)) if b else (None, None, None)
            for b in program.buffers
        ]

        def column(values: Any) -> Any:
            return np.array(
                [values(buffer) if buffer else 0 for buffer in program.buffers], np.int64
            )

        self._sizes = column(lambda buffer: math.prod(buffer.shape) * buffer.dtype.itemsize)
        self._misalignment = column(lambda buffer: buffer.dtype.itemsize - 1)
        self._is_exclusive = column(lambda buffer: buffer.exclusive).astype(bool)
        self._presence = column(lambda buffer: buffer.presence or 0)
        self._optional = np.flatnonzero(column(lambda buffer: buffer.presence is not None))
        self._lists = np.flatnonzero(column(lambda buffer: buffer.length is not None))
        self.addresses = np.zeros(len(program.buffers), np.int64)
        self.strided: dict[int, tuple[tuple[int, ...], int, int]] = {}
        self._accepted: Any = None  # What the last call to `bind` found, if it refused nothing.
        self._table: Any = None

    def bind(self, first: int, arrays: list[Any]) -> Sequence[int]:
        """As `Executable.bind`."""
        refuse_capture(self._device)
        end = first + len(arrays)
        accepted, self._accepted = self._accepted, None
        self.strided = {i: layout for i, layout in self.strided.items() if not first <= i < end}
        refused: list[int] = []
        absent: list[int] = []
        ndarray, devices = cupy.ndarray, (self._device.id, -1)
        # This is most of a step's time on the host, so it tests only for the usual array.
        addresses = [
            data.ptr
            if type(array) is ndarray
            and (data := array.data).device_id in devices
            and array.dtype is dtype
            and array.shape == shape
            and array.strides == strides
            else 0
            for array, (shape, dtype, strides) in zip(
                arrays, self._expected[first:end], strict=True
            )
        ]
        for index, array in enumerate(() if all(addresses) else arrays, first):
            if addresses[index - first] or not (buffer := self._buffers[index]):
                continue
            is_here = type(array) is ndarray and array.data.device_id in devices
            if buffer.length is not None and (array is None or is_here):
                self._take_length(index, array)
            if is_here and self._take_strided(index, array):
                addresses[index - first] = array.data.ptr
            else:
                (absent if array is None and buffer.presence is not None else refused).append(index)
        found = first, addresses, self.strided, absent, refused, self._sizes[self._lists].tolist()
        if found != accepted:
            self.addresses[first:end], self._table = addresses, None
            optional = self._optional[(first <= self._optional) & (self._optional < end)]
            self._registers[self._presence[optional]] = 1
            self._registers[self._presence[absent]] = 0
            unusable = self._overlapping() | (self.addresses & self._misalignment != 0)
            unusable[refused] = True
            if positions := np.flatnonzero(unusable[first:end]).tolist():
                return positions
        self._accepted = found
        return ()

    def _take_length(self, index: int, array: Any) -> None:
        buffer = self._buffers[index]
        assert buffer is not None
        self._registers[buffer.length] = 0 if array is None or not array.ndim else len(array)
        self._sizes[index] = 0 if array is None else array.nbytes

    def _take_strided(self, index: int, array: Any) -> bool:
        buffer = self._buffers[index]
        if buffer is None or array.dtype != buffer.dtype:
            return False
        if buffer.length is not None:
            return array.ndim and array.shape[1:] == buffer.shape[1:] and array.flags.c_contiguous  # type: ignore[no-any-return]
        if array.shape != buffer.shape:
            return False
        if array.flags.c_contiguous or (span := extent(array)) is None:
            return True
        if any(stride % array.itemsize for stride in array.strides):
            return False
        self.strided[index] = (array.strides, *span)
        return not (buffer.exclusive and is_broadcast(array))

    def _overlapping(self) -> Any:
        """Flag parameters and state that overlap, and other arrays whose extent crosses theirs."""
        lows, highs = self.addresses.copy(), self.addresses + self._sizes
        for index, (_, low, high) in self.strided.items():
            lows[index], highs[index] = low, high
        has_memory = (self.addresses != 0) & (self._sizes != 0)
        exclusive = np.flatnonzero(has_memory & self._is_exclusive)
        # Extents that start before this one's end, less those that end by its start, cross it.
        crossing = np.searchsorted(np.sort(lows[exclusive]), highs)
        crossing -= np.searchsorted(np.sort(highs[exclusive]), lows, side="right")
        flags = has_memory & (crossing > self._is_exclusive)
        if suspects := exclusive[flags[exclusive]].tolist():
            pairs = overlapping({index: self._layout(index) for index in suspects})
            flags[suspects] = False
            flags[list(itertools.chain(*itertools.islice(pairs, len(suspects))))] = True
        return flags

    def _layout(self, index: int) -> Layout:
        buffer = self._buffers[index]
        assert buffer is not None
        contiguous = _contiguous_strides(buffer.shape, buffer.dtype.itemsize)
        strides = self.strided[index][0] if index in self.strided else contiguous
        return Layout(int(self.addresses[index]), buffer.shape, strides, buffer.dtype.itemsize)

    def table(self, tail: Any) -> Any:
        """Return the words that `Stream` reads, with `tail` between the buffers and the layouts."""
        if self._table is None:
            self._table = self._new_table(tail)
        self._table[2 * len(self.addresses) :][: len(tail)] = tail
        return self._table

    def _new_table(self, tail: Any) -> Any:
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
        """Return a bound buffer as an array of `dtype`, of the same size, and squeezed."""
        buffer, address = self._buffers[index], int(self.addresses[index])
        assert buffer is not None
        if not address:
            return np.zeros((), dtype)[()]
        layout = self._layout(index)
        low, high = layout.extent()
        memory = cupy.cuda.UnownedMemory(low, high - low, None, self._device.id)
        pointer = cupy.cuda.MemoryPointer(memory, address - low)
        return cupy.ndarray(buffer.shape, dtype, pointer, layout.strides).squeeze()
