"""Check arrays and record where they are, in generated code: Python would take most of a step."""

import ctypes
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from optimcore.arrays import Layout, overlapping
from optimcore.fusion import Program
from optimcore_numpy import tables
from optimcore_numpy.ir import Function, Module, Value
from optimcore_numpy.jit import Compiler, Target
from optimcore_numpy.strides import write_mover
from optimcore_numpy.tables import ABSENT, CONTIGUOUS, EXCLUSIVE, OTHER_DEVICE, SHARED, STRIDED

# Offsets in CPython's and NumPy's structs, which `can_read_objects` verifies.
_HEAD = object.__basicsize__
_TYPE, _LENGTH, _ITEMS = _HEAD - 8, _HEAD, _HEAD + 8
_DATA, _NDIM, _SHAPE, _STRIDES, _DTYPE, _FLAGS = (_HEAD + 8 * word for word in (0, 1, 2, 3, 5, 6))
_BYTE_ORDER, _TYPE_NUMBER = _HEAD + 10, _HEAD + 12
_C_CONTIGUOUS, _ALIGNED, _WRITABLE = 0x1, 0x100, 0x400
_SWAPPED = ord(">" if np.little_endian else "<")

_ZERO = ctypes.c_int64(0)  # ctypes passes this sooner than it converts an int.
_STALE = -1
_NEVER_MOVED = -1
"""Complex arrays are checked here, but only the library computes with them."""


def can_read_objects() -> bool:
    """Whether lists and arrays are laid out in memory as the generated binder assumes."""
    array = np.empty((2, 3), np.dtype(np.float32).newbyteorder()).T
    items = [array]

    def at(address: int, kind: Any = ctypes.c_int64) -> Any:
        return kind.from_address(address).value

    # In this order, no pointer is followed before its neighbours have shown it to be one.
    return bool(
        ctypes.sizeof(ctypes.c_void_p) == 8
        and at(id(array) + _TYPE) == id(np.ndarray)
        and at(id(array) + _DATA) == tables.address(array)
        and at(id(array) + _NDIM, ctypes.c_int32) == 2
        and at(id(array) + _DTYPE) == id(array.dtype)
        and at(id(array) + _FLAGS, ctypes.c_int32) == array.flags.num
        and at(at(id(array) + _SHAPE)) == array.shape[0]
        and at(at(id(array) + _STRIDES) + 8) == array.strides[1]
        and at(id(array.dtype) + _BYTE_ORDER, ctypes.c_uint8) == _SWAPPED
        and at(id(array.dtype) + _TYPE_NUMBER, ctypes.c_int32) == array.dtype.num
        and at(id(items) + _LENGTH) == 1
        and at(at(id(items) + _ITEMS)) == id(array)
    )


def _write_inspect(module: Module) -> Function:
    """`inspect(view, object, binding)`: fill in the view, or return 1 to refuse the object."""
    f = module.function("inspect", 3)
    view, item, binding = tables.View(f.args[0]), f.args[1], tables.Binding(f.args[2])

    def refuse_if(condition: Value) -> None:
        with f.when(condition):
            f.leave(1)

    def integer(address: Value) -> Value:
        return f.load(address, "i32").to("sext", "i64")

    with f.when(view.presence != 0):
        f.store(view.presence, (item != id(None)).to("uitofp", "double"))
        with f.when(item == id(None)):
            view.layout, view.low, view.high = ABSENT, 0, 0
            with f.when(view.length != 0):
                f.store(view.length, 0)
            f.leave()
    refuse_if(f.load(item + _TYPE) != id(np.ndarray))
    dtype, flags, is_exclusive = (
        f.load(item + _DTYPE),
        integer(item + _FLAGS),
        view.role == EXCLUSIVE,
    )
    needed = is_exclusive.choose(_ALIGNED | _WRITABLE, _ALIGNED)
    refuse_if(
        (integer(item + _NDIM) != view.ndim)
        | (integer(dtype + _TYPE_NUMBER) != view.type_number)
        | (f.load(dtype + _BYTE_ORDER, "i8") == _SWAPPED)
        | (flags & needed != needed)
    )
    shape, strides, address = f.load(item + _SHAPE), f.load(item + _STRIDES), f.load(item + _DATA)
    is_contiguous = flags & _C_CONTIGUOUS != 0
    with f.when(view.length != 0):
        refuse_if(~is_contiguous)
        f.store(view.shape, f.load(shape))
        f.store(view.length, f.load(shape).to("sitofp", "double"))
        view.nbytes = view.itemsize
        for axis in f.range(0, view.ndim * 8, 8):
            view.nbytes *= f.load(shape + axis)
    for axis in f.range(0, view.ndim * 8, 8):
        refuse_if(f.load(shape + axis) != f.load(view.shape + axis))
    low, high = f.variable(address), f.variable(address + view.nbytes)
    with f.when(~is_contiguous):
        with f.when(view.mover == 0):
            binding.stale = 1
        high.set(address + view.itemsize)
        for axis in f.range(0, view.ndim * 8, 8):
            last, stride = f.load(shape + axis) - 1, f.load(strides + axis)
            refuse_if(is_exclusive & (last > 0) & (stride == 0))
            with f.when(is_exclusive & (stride != f.load(view.strides + axis))):
                binding.stale = 1
            f.store(view.strides + axis, stride)
            low.set(low + (stride < 0).choose(last * stride, 0))
            high.set(high + (stride < 0).choose(0, last * stride))
    with f.when(is_exclusive & ((low != view.low) | (high != view.high))):
        binding.stale = 1
    view.layout = is_contiguous.choose(CONTIGUOUS, STRIDED)
    view.address, view.low, view.high = address, low, high
    return f


def write_bind(module: Module, target: Target) -> Function:
    """`bind(binding, first, list)`: return the number refused, or `_STALE`."""
    inspect, check_overlaps = _write_inspect(module), _write_check_overlaps(module)
    f = module.function("bind", 3)
    binding, first, items = tables.Binding(f.args[0]), f.args[1], f.args[2]
    count = f.load(items + _LENGTH)
    for index in f.range(0, count):
        view = tables.View(binding.views, first + index)
        with f.when(view.role != OTHER_DEVICE):
            item = f.load(f.load(items + _ITEMS) + index * 8)
            view.refused = f.call(inspect, view.at, item, binding.at)
    with f.when(binding.stale != 0):
        f.leave(_STALE)
    f.leave(f.call(check_overlaps, binding.at, first, count))
    return f


def _write_check_overlaps(module: Module) -> Function:
    """`check(binding, first, count)`: refuse what overlaps an exclusive array; count refusals."""
    f = module.function("check_overlaps", 3)
    binding, first, count = tables.Binding(f.args[0]), f.args[1], f.args[2]
    refused = f.variable(0)
    for index in f.range(first, first + count):
        view = tables.View(binding.views, index)
        with f.when((view.role == SHARED) & (view.low < view.high)):
            # Find the last extent that starts below this one's end. A sentinel comes first.
            found, size = f.variable(0), f.variable(binding.extent_count)
            lows, high = binding.lows, view.high
            with f.loop(lambda size=size: size > 1):  # type: ignore[misc]
                half = size >> 1
                found.set(found + (f.load(lows + (found + half) * 8) < high).choose(half, 0))
                size.set(size - half)
            with f.when(f.load(binding.highs + found * 8) > view.low):
                view.refused = 1
        refused.set(refused + view.refused)
    f.leave(refused)
    return f


def _view(form: tuple[Any, ...] | None) -> tuple[int, ...]:
    """Return the view of a buffer, less its addresses."""
    if form is None:
        return OTHER_DEVICE, *[0] * 14
    shape, dtype, exclusive = form
    wanted = len(shape), 0, dtype.num, dtype.itemsize, math.prod(shape) * dtype.itemsize
    mover = _NEVER_MOVED if dtype.kind == "c" else 0
    return EXCLUSIVE if exclusive else SHARED, *wanted, 0, 0, mover, *[0] * 6


class Binder:
    """The views of a program's buffers."""

    def __init__(self, program: Program, compiler: Compiler) -> None:
        self._buffers, self._compiler = program.buffers, compiler
        code = compiler.addresses([(write_bind,)])
        forms: dict[Any, int] = {}  # A model has few, however many buffers it has.
        form = [forms.setdefault(b and b[:3], len(forms)) for b in program.buffers]
        self._shapes = np.array([n for b in program.buffers if b for n in b.shape], np.int64)
        self._strides = np.zeros_like(self._shapes)
        self.views = np.array(list(map(_view, forms)), tables.View.dtype)[form]
        offsets = 8 * (np.cumsum(self.views["ndim"]) - self.views["ndim"])
        self.views["shape"] = tables.address(self._shapes) + offsets
        self.views["strides"] = tables.address(self._strides) + offsets
        registers = tables.address(program.registers)
        for field in ("presence", "length"):
            numbers = (b and getattr(b, field) for b in program.buffers)
            self.views[field] = [0 if x is None else registers + 8 * x for x in numbers]
        self._exclusive = np.flatnonzero(self.views["role"] == EXCLUSIVE)
        self._extents = np.zeros((2, len(self._exclusive) + 1), np.int64)
        record = (tables.address(self.views), 0, *map(tables.address, self._extents), 1)
        self._binding = np.array(record, tables.Binding.dtype)
        self._address = ctypes.c_int64(tables.address(self._binding))
        word = ctypes.c_int64
        self._bind = ctypes.PYFUNCTYPE(word, word, word, ctypes.py_object)(code[write_bind,])

    def bind(self, first: int, arrays: list[Any]) -> Sequence[int]:
        """As `Executable.bind`."""
        if type(arrays) is not list or not 0 <= first <= len(self._buffers) - len(arrays):
            raise ValueError("bind takes a list of arrays, and no more than there are buffers")
        outcome = self._bind(self._address, first or _ZERO, arrays)
        if not outcome:
            return ()
        refused = self.views["refused"][first : first + len(arrays)]
        if outcome == _STALE and not refused.any():
            self._provide_movers()
            self._index_extents(first, len(arrays))
            if not self._binding["stale"]:
                return self.bind(first, arrays)
        return np.flatnonzero(refused).tolist()

    def _provide_movers(self) -> None:
        """They take as long to compile as a kernel, and many programs never need one."""
        views = self.views
        for itemsize in set(
            views["itemsize"][(views["layout"] == STRIDED) & (views["mover"] == 0)].tolist()
        ):
            (mover,) = self._compiler.addresses([(write_mover, itemsize)]).values()
            views["mover"][(views["itemsize"] == itemsize) & (views["mover"] == 0)] = mover

    def _index_extents(self, first: int, count: int) -> None:
        """Sort the exclusive arrays by address, or refuse those that overlap."""
        lows, highs = self.views["low"], self.views["high"]
        order = self._exclusive[lows[self._exclusive] < highs[self._exclusive]]
        order = order[np.argsort(lows[order])]
        low, high = lows[order], np.maximum.accumulate(highs[order])
        layouts = {i: self._layout(i) for i in order.tolist()} if any(low[1:] < high[:-1]) else {}
        if pairs := list(itertools.islice(overlapping(layouts), len(order))):
            self.views["refused"][np.ravel(pairs)] = 1
            if not self.views["refused"][first : first + count].any():
                raise RuntimeError("the state's own arrays overlap")
            return
        self._extents[:, 1 : len(order) + 1] = low, high
        self._binding["extent_count"], self._binding["stale"] = len(order) + 1, 0

    def _layout(self, index: int) -> Layout:
        view, buffer = self.views[index], self._buffers[index]
        assert buffer is not None
        if view["layout"] == CONTIGUOUS:
            return Layout(int(view["address"]), (int(view["nbytes"]),), (1,), 1)
        strides = (ctypes.c_int64 * len(buffer.shape)).from_address(int(view["strides"]))
        return Layout(int(view["address"]), buffer.shape, tuple(strides), buffer.dtype.itemsize)
