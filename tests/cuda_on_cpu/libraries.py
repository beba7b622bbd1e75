"""What CuPy leaves to cuBLAS, Thrust and its scans, done by NumPy. Each counts as one launch."""

import ctypes

import numpy as np


def install(cupy, launches):
    """Replace matrix products, sorts and cumulative sums."""

    def on_host(x):
        """The stand-in's device memory is the host's, so this is a view, and no read."""
        if not isinstance(x, cupy.ndarray):
            raise TypeError(f"Unsupported type {type(x)}")
        if not x.size:
            return np.empty(x.shape, x.dtype)
        block = (ctypes.c_char * x.data.mem.size).from_address(x.data.mem.ptr)
        return np.ndarray(x.shape, x.dtype, block, x.data.ptr - x.data.mem.ptr, x.strides)

    def launched(function, *arrays, out=None, **keywords):
        launches.value += 1
        with np.errstate(all="ignore"):
            result = np.asarray(function(*map(on_host, arrays), **keywords))
        out = cupy.empty(result.shape, result.dtype) if out is None else out
        on_host(out)[...] = result
        return out

    def matmul(a, b, out=None):
        return launched(np.matmul, a, b, out=out)

    def dot(a, b, out=None):
        return launched(np.dot, a, b, out=out)

    def sort(a, axis=-1, kind=None):
        return launched(np.sort, a, axis=axis, kind="stable")

    def argsort(a, axis=-1, kind=None):
        return launched(np.argsort, a, axis=axis, kind="stable")

    def lexsort(keys):
        return launched(np.lexsort, keys)

    def cumsum(a, axis=None, dtype=None, out=None):
        return launched(np.cumsum, a, out=out, axis=axis, dtype=dtype)

    cupy.matmul = cupy.ndarray.__matmul__ = matmul
    cupy.lexsort = lexsort
    cupy.cumsum = cupy.ndarray.cumsum = cumsum
    cupy.ndarray.dot, cupy.sort, cupy.ndarray.argsort = dot, sort, argsort
