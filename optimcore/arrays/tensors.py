"""PyTorch's tensors, and NumPy views of those on the CPU. PyTorch is never imported here."""

import contextlib
import ctypes
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from optimcore.arrays.memory import Place
from optimcore.arrays.namespace import Array, dtype_name, numpy_dtype

_DTYPES = frozenset(
    """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 bfloat16 float16 float32 float64
    complex64 complex128""".split()  # noqa: SIM905
)

_FIRST_ADDRESS = 1
"""A buffer cannot start at 0."""


def is_tensor(value: Any) -> bool:
    """Whether `value` is a PyTorch tensor, of any class."""
    return issubclass(type(value), getattr(sys.modules.get("torch"), "Tensor", ()))


def is_viewed(place: Place) -> bool:
    """Whether NumPy's kernels serve the arrays of `place`, through views."""
    return place.library == "torch" and place.device_name == "cpu"


def is_subclass(value: Any) -> bool:
    """Whether `value` is a tensor whose class has its own say in what operations do."""
    if not is_tensor(value):
        return False
    torch = sys.modules["torch"]
    is_usual = type(value) in (torch.Tensor, torch.nn.Parameter)
    return not is_usual and type(value.detach()) is not torch.Tensor


def has_memory(tensor: Array) -> bool:
    """Whether a tensor holds its own elements, unlike a meta, fake, distributed or freed one."""
    torch = sys.modules["torch"]
    if tensor.is_meta or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    is_dense = tensor.layout is torch.strided and tensor.numel()
    return not is_dense or bool(tensor.untyped_storage().nbytes())


def is_lazy(value: Any) -> bool:
    """Whether `value` belongs to a lazy module, and has no shape until the first forward pass."""
    return is_tensor(value) and sys.modules["torch"].nn.parameter.is_lazy(value)


def is_constant(value: Any) -> bool:
    """Whether `value` is an `nn.Parameter` of integers or booleans, which can have no gradient."""
    is_parameter = is_tensor(value) and isinstance(value, sys.modules["torch"].nn.Parameter)
    return is_parameter and not (value.dtype.is_floating_point or value.dtype.is_complex)


def writing(array: Array) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which `array` can change, even if it was made in inference mode."""
    if is_tensor(array) and array.is_inference():
        return sys.modules["torch"].inference_mode()  # type: ignore[no-any-return]
    return contextlib.nullcontext()


def mark_changed(tensors: list[Array]) -> None:
    """Tell autograd of a write through views, so that it refuses a graph with the old values."""
    if tensors:
        increment = sys.modules["torch"].autograd.graph.increment_version
        try:
            increment(tensors)
        except (RuntimeError, TypeError):  # Older releases take one at a time.
            for tensor in tensors:
                increment(tensor)


@functools.cache
def viewed_dtype(dtype: Any) -> np.dtype[Any] | None:
    """Return NumPy's form of a tensor's dtype, if it has one."""
    return numpy_dtype(name) if (name := dtype_name(dtype)) in _DTYPES else None


@functools.cache
def _address_space() -> memoryview:
    """Return all memory as one buffer, in which a view is an offset.

    `Tensor.numpy()` takes several times as long, and forbids resizing the tensor for good.
    """
    return memoryview((ctypes.c_char * sys.maxsize).from_address(_FIRST_ADDRESS))


def _form(value: Any) -> tuple[Any, ...] | None:
    """Return the shape, dtype and strides of a view, if the memory of `value` is its elements."""
    if not is_tensor(value) or is_subclass(value):
        return None
    if not value.is_cpu or value.is_neg() or value.is_conj():
        return None
    try:
        if (dtype := viewed_dtype(value.dtype)) is None or (value.numel() and not value.data_ptr()):
            return None
        strides = None if value.is_contiguous() else [n * dtype.itemsize for n in value.stride()]
        return tuple(value.shape), dtype, strides
    except RuntimeError:  # It is sparse, nested or otherwise opaque.
        return None


class Views:
    """NumPy views of a list of tensors, which are made again only when those have changed.

    A view is an address, and keeps nothing alive. It is valid while the caller holds its tensor.

    Args:
        are_tensors: For each item, whether it must be a tensor or `None`. The others pass.
        are_private: Only their memory is watched, since nothing should give them another form.

    Attributes:
        arrays: The views of the last `update`.
        refused: The positions of the items that have no view.
    """

    def __init__(self, are_tensors: Sequence[bool], are_private: bool = False) -> None:
        self._are_tensors, self._are_private = are_tensors, are_private
        self._others = [i for i, is_one in enumerate(are_tensors) if not is_one]
        self._types: list[type] | None = None
        self._addresses: list[int] = []
        self.arrays: list[Any] = []
        self.refused: list[int] = []

    def update(self, values: list[Any]) -> bool:
        """Bring the views in line with `values`, and say whether any is new."""
        if not self._has_form(values):
            self._describe(values)
        addresses = list(map(self._address_of, itertools.compress(values, self._are_viewed)))
        if is_new := addresses != self._addresses:
            space = _address_space()
            old, self._addresses = self._addresses or itertools.repeat(-1), []
            for (i, shape, dtype, strides), now, before in zip(
                self._forms, addresses, old, strict=False
            ):
                if now != before:
                    self.arrays[i] = (
                        np.ndarray(shape, dtype, space, now - _FIRST_ADDRESS, strides)
                        if now
                        else np.empty(0, dtype).reshape(shape if 0 in shape else 0)
                    )
            self._addresses = addresses
        return is_new

    def of(self, values: list[Any]) -> list[Any]:
        """Return the list that `update` was given, with views in place of its tensors."""
        arrays = self.arrays.copy()
        for position in self._others:
            arrays[position] = values[position]
        return arrays

    def _has_form(self, values: list[Any]) -> bool:
        if self.refused or list(map(type, values)) != self._types:
            return False
        viewed = list(itertools.compress(values, self._are_viewed))
        try:
            # One property at a time, which keeps the loops out of Python.
            for read, known in self._properties:
                if not all(map(operator.eq, map(read, viewed), known)):
                    return False
        except RuntimeError:
            return False
        return True

    def _describe(self, values: list[Any]) -> None:
        self._types, self._addresses = None, []
        wanted = [
            is_one and x is not None for is_one, x in zip(self._are_tensors, values, strict=True)
        ]
        forms = [
            _form(x) if is_wanted else None for x, is_wanted in zip(values, wanted, strict=True)
        ]
        self.refused = [i for i, form in enumerate(forms) if wanted[i] and not form]
        self._are_viewed = list(map(bool, forms))
        self._forms: list[tuple[Any, ...]] = [(i, *form) for i, form in enumerate(forms) if form]
        self.arrays = [None] * len(values)

        tensor = sys.modules["torch"].Tensor
        self._address_of = tensor.data_ptr
        viewed = list(itertools.compress(values, self._are_viewed))
        is_strided = any(strides for *_, strides in self._forms)
        readers: list[Callable[[Any], Any]] = [
            tensor.stride if is_strided else tensor.is_contiguous
        ]
        if self._are_private:
            readers.append(operator.attrgetter("nbytes"))
        else:
            readers += [*map(operator.attrgetter, ("shape", "dtype", "is_cpu")), tensor.is_neg]
            readers += [tensor.is_conj] * any(form[2].kind == "c" for form in self._forms)
        self._properties = [(read, list(map(read, viewed))) for read in readers]
        self._types = list(map(type, values))
