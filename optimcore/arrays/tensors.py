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

_MOST_ADDRESSES = 4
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


def _guard(tensors: list[Array]) -> Callable[..., bool]:
    """Return a test of whether other tensors are like these in all but their memory.

    It is the one that `torch.compile` uses, and takes a tenth of the time of asking in Python.
    """
    make = sys.modules["torch"]._C._dynamo.guards.TensorGuards
    return make(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[no-any-return]


@functools.cache
def _can_guard() -> bool:
    """That test is not public, so see it work. Without it, each step makes its views anew."""
    try:
        x = sys.modules["torch"].ones(2, 2, device="cpu").cfloat()
        holds = _guard([x])
        others = x[:1], x.t(), x.cdouble(), x.conj(), x._neg_view(), x.to("meta"), x.to_sparse()
        return holds(x.clone()) and not any(map(holds, (*others, None)))
    except (AttributeError, RuntimeError, TypeError):
        return False


class _ByAddress(dict[int, np.ndarray[Any, Any]]):
    """Views of one form. An allocator gives a gradient the same few addresses again and again."""

    __slots__ = ("form",)

    def __init__(self, form: tuple[Any, ...]) -> None:
        self.form = form

    def __missing__(self, address: int) -> np.ndarray[Any, Any]:
        shape, dtype, strides = self.form
        if not address:  # The tensor is empty, or has been freed and must not be bound.
            return np.empty(shape if 0 in shape else 0, dtype)
        if len(self) == _MOST_ADDRESSES:
            self.clear()
        self[address] = view = np.ndarray(
            shape, dtype, _address_space(), address - _FIRST_ADDRESS, strides
        )
        return view

    __repr__ = object.__repr__  # Showing a view would read memory that may have been freed.


class Views:
    """NumPy views of a list of tensors, which are made again only when those have changed.

    A view is an address, and keeps nothing alive. It is valid while the caller holds its tensor.

    Args:
        are_tensors: For each item, whether it must be a tensor or `None`. The others pass.

    Attributes:
        refused: The positions of the items that have no view.
    """

    def __init__(self, are_tensors: Sequence[bool]) -> None:
        self._are_tensors = are_tensors
        self._others = [i for i, is_one in enumerate(are_tensors) if not is_one]
        self._types: list[type] | None = None
        self._is_whole = False
        self._are_viewed: list[bool] = []
        self._addresses: list[int] = []
        self._views: list[Any] = []
        self._address_of = sys.modules["torch"].Tensor.data_ptr
        self._holds: Callable[..., bool] = bool
        self.refused: list[int] = []

    def update(self, values: list[Any]) -> bool:
        """Bring the views in line with `values`, and say whether any is new."""
        if self._is_whole:  # The guard looks at the types.
            viewed, has_types = values, True
        else:
            viewed = list(itertools.compress(values, self._are_viewed))
            has_types = list(map(type, values)) == self._types
        if not (has_types and self._holds(*viewed)):
            viewed = self._describe(values)
        addresses = list(map(self._address_of, viewed))
        if addresses == self._addresses:
            return False
        views: list[Any] = list(map(operator.getitem, self._by_address, addresses))
        if len(views) < len(values):
            rest = iter(views)
            views = [next(rest) if is_viewed else None for is_viewed in self._are_viewed]
        self._views, self._addresses = views, addresses
        return True

    def of(self, values: list[Any]) -> list[Any]:
        """Return the list that `update` was given, with views in place of its tensors."""
        arrays = self._views.copy()
        for position in self._others:
            arrays[position] = values[position]
        return arrays

    def _describe(self, values: list[Any]) -> list[Array]:
        """Note the forms of `values`, and return the tensors that can be viewed."""
        self._is_whole, self._types, self._addresses = False, None, []
        given = [x if is_one else None for is_one, x in zip(self._are_tensors, values, strict=True)]
        forms = list(map(_form, given))
        self.refused = [i for i, form in enumerate(forms) if not form and given[i] is not None]
        self._are_viewed = list(map(bool, forms))
        self._by_address = [_ByAddress(form) for form in forms if form]
        self._views = [None] * len(values)
        viewed = list(itertools.compress(values, forms))
        if _can_guard() and not self.refused:
            self._holds = _guard(viewed)
            self._is_whole, self._types = all(forms), list(map(type, values))
        return viewed
