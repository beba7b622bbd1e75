"""What CuPy leaves to cuBLAS, cuSOLVER, Thrust and its scans, done by NumPy as one launch each."""

import ctypes
import functools
import inspect
import sys

import numpy as np

_SOLVERS = ("cholesky", "eigh", "eigvalsh", "inv", "qr", "slogdet", "solve", "svd")


def _without_raising(solver, a, *others, **keywords):
    """Where LAPACK would raise, CuPy by default does not. Such a matrix's results are NaN here."""

    def is_solvable(matrix):
        try:
            solver(matrix, *(np.zeros(len(matrix)) for _ in others), **keywords)
        except np.linalg.LinAlgError:
            return False
        return True

    if a.ndim < 2:
        return solver(a, *others, **keywords)
    failed = np.zeros(a.shape[:-2], bool)
    for index in np.ndindex(failed.shape):
        failed[index] = not (np.isfinite(a[index]).all() and is_solvable(a[index]))
    identity = np.eye(*a.shape[-2:], dtype=a.dtype)
    results = solver(np.where(failed[..., None, None], identity, a), *others, **keywords)

    def spoiled(x):
        return np.where(failed.reshape(failed.shape + (1,) * (x.ndim - failed.ndim)), np.nan, x)

    return tuple(map(spoiled, results)) if isinstance(results, tuple) else spoiled(results)


def install(cupy, launches):
    """Replace matrix products, decompositions, sorts and cumulative sums."""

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
            result = function(*map(on_host, arrays), **keywords)
        if isinstance(result, tuple):  # CuPy's have no names.
            return tuple(map(on_device, result))
        return on_device(result, out)

    def on_device(result, out=None):
        result = np.asarray(result)
        out = cupy.empty(result.shape, result.dtype) if out is None else out
        on_host(out)[...] = result
        return out

    def matmul(a, b, out=None):
        return launched(np.matmul, a, b, out=out)

    def dot(a, b, out=None):
        return launched(np.dot, a, b, out=out)

    def tensordot(a, b, axes=2):
        return launched(np.tensordot, a, b, axes=axes)

    def replace_solver(name):
        original, count = getattr(cupy.linalg, name), 2 if name == "solve" else 1
        names = inspect.signature(original).parameters

        def solver(*args, **keywords):
            keywords.update(zip(list(names)[count:], args[count:], strict=False))
            quiet = functools.partial(_without_raising, getattr(np.linalg, name))
            return launched(quiet, *args[:count], **keywords)

        # CuPy's norms, ranks and pseudo-inverses find it in its own module.
        for module in (cupy.linalg, sys.modules[original.__module__]):
            setattr(module, name, solver)

    def sort(a, axis=-1, kind=None):
        return launched(np.sort, a, axis=axis, kind="stable")

    def argsort(a, axis=-1, kind=None):
        return launched(np.argsort, a, axis=axis, kind="stable")

    def lexsort(keys):
        return launched(np.lexsort, keys)

    def cumsum(a, axis=None, dtype=None, out=None):
        return launched(np.cumsum, a, out=out, axis=axis, dtype=dtype)

    for name in _SOLVERS:
        replace_solver(name)
    cupy.matmul = cupy.linalg.matmul = cupy.ndarray.__matmul__ = matmul
    cupy.tensordot = tensordot
    cupy.inner, cupy.vdot = (functools.partial(launched, f) for f in (np.inner, np.vdot))
    cupy.lexsort = lexsort
    cupy.cumsum = cupy.ndarray.cumsum = cumsum
    cupy.ndarray.dot, cupy.sort, cupy.ndarray.argsort = dot, sort, argsort
