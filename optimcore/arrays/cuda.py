"""Crossing between the host and CuPy's devices, in ways that hold under unified memory too.

With `CUPY_ENABLE_UMP=1`, CuPy wraps a host array even when told to copy it, so queued kernels may
outlive it; and `get`, `float` and `bool` may read an array without waiting for its stream.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import optree
from array_api_compat import is_cupy_array


def upload(host: np.ndarray[Any, Any]) -> Any:
    """Return a copy of `host` on the current device, without waiting for that device."""
    cupy, dtype = (
        sys.modules["cupy"],
        host.dtype if host.dtype.isnative else host.dtype.newbyteorder(),
    )
    # CuPy always gathers a list in pinned memory, which it holds until the device has read it.
    return cupy.asarray([host], dtype)[0] if host.size else cupy.empty(host.shape, dtype)


def asarray(value: Any, /, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    """As CuPy's `asarray`, but what comes from the host is always copied."""
    xp = sys.modules["array_api_compat.cupy"]
    if options.get("copy") is False or not all(map(_is_on_host, optree.tree_iter(value))):
        return xp.asarray(value, dtype=dtype, device=device, **options)
    with device or xp.cuda.Device():
        return upload(np.asarray(value, dtype))


def _is_on_host(value: Any) -> bool:
    return isinstance(value, int | float | complex | np.ndarray | np.generic)


def readable(value: Any) -> Any:
    """Return a copy of a CuPy array on the host, once it is computed. Anything else passes."""
    if not is_cupy_array(value):
        return value
    with value.device:
        return value.get(out=np.empty(value.shape, value.dtype))


def unassignable(array: Any) -> Any:
    """Return a view that refuses assignments and operators in place. CuPy has no flag for that."""
    view = array.view(_unassignable_type())
    view.guarded = array.data.mem
    return view


@functools.cache
def _unassignable_type() -> type:
    base = sys.modules["cupy"].ndarray

    def guarding(name: str) -> Callable[..., Any]:
        def method(self: Any, *args: Any) -> Any:
            if self.data.mem is self.guarded:  # A copy is of this type too, and may be written.
                raise ValueError("assignment destination is read-only")
            return getattr(base, name)(self, *args)

        return method

    def inherit(self: Any, source: Any) -> None:
        self.guarded = getattr(source, "guarded", None)

    names = "__setitem__ __iadd__ __isub__ __imul__ __itruediv__ __ipow__ fill"
    methods = {name: guarding(name) for name in names.split()}
    return type("ndarray", (base,), {**methods, "__array_finalize__": inherit, "guarded": None})


def is_increasing(indices: Any, stop: int) -> bool:
    """Whether an int64 vector rises strictly within `range(stop)`, by one launch and one read."""
    if len(indices) < 2:
        return all(0 <= index < stop for index in readable(indices))
    return bool(readable(_all_in_order()(indices[:-1], indices[1:], stop)))


@functools.cache
def _all_in_order() -> Any:
    given, test = "int64 x, int64 y, int64 stop", "0 <= x && x < y && y < stop"
    kernel = sys.modules["cupy"].ReductionKernel
    return kernel(given, "bool all", test, "a && b", "all = a", "true", "optimcore_in_order")


def refuse_capture(device: Any) -> None:
    """Raise if the current stream of `device` is recording a graph."""
    if sys.modules["cupy"].cuda.get_current_stream(device.id).is_capturing():
        raise RuntimeError(
            "an optimizer cannot run during CUDA graph capture, even with capturable=True, because "
            "a replay would not advance its counts and schedules; capture the forward and backward "
            "passes alone, and call step() after each launch of the graph"
        )
