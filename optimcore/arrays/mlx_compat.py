"""What MLX lacks of the array-API standard, as far as we use it. array-api-compat has no such part.

Its arrays have no device, as all of them are in one memory.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

_TAKE_A_DEVICE = ("arange", "empty", "eye", "full", "ones", "zeros")


def _without_device(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, device=None, **kwargs: function(*args, **kwargs)


class _Linalg:
    def __init__(self, mx: Any) -> None:
        self._mx = mx

    def __getattr__(self, name: str) -> Any:
        # Decompositions have no kernels for the GPU.
        return functools.partial(getattr(self._mx.linalg, name), stream=self._mx.cpu)

    def vector_norm(self, x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
        axes = range(x.ndim) if axis is None else np.atleast_1d(axis).tolist()
        if ord == 0:
            return (x != 0).sum(tuple(axes), keepdims=keepdims).astype(self._mx.abs(x).dtype)
        for each in axes:  # With two axes at once, `norm` would take them for a matrix.
            x = self._mx.linalg.norm(x, ord, each, keepdims=True)
        return self._mx.abs(x if keepdims else self._mx.squeeze(x, tuple(axes)))

    def matrix_norm(self, x: Any, *, keepdims: bool = False, ord: Any = "fro") -> Any:
        return self.norm(x, ord, (-2, -1), keepdims=keepdims)

    def diagonal(self, x: Any) -> Any:
        return self._mx.diagonal(x, axis1=-2, axis2=-1)

    def matrix_power(self, x: Any, n: int) -> Any:
        return functools.reduce(self._mx.matmul, [x] * n)

    def svd(self, x: Any, *, full_matrices: bool = True) -> tuple[Any, Any, Any]:
        u, s, vh = self._mx.linalg.svd(x, stream=self._mx.cpu)
        return (
            (u, s, vh) if full_matrices else (u[..., : s.shape[-1]], s, vh[..., : s.shape[-1], :])
        )

    def svdvals(self, x: Any) -> Any:
        return self._mx.linalg.svd(x, compute_uv=False, stream=self._mx.cpu)


class Library:
    """Stands for the module `mlx.core`, with the standard's signatures."""

    def __init__(self, mx: Any) -> None:
        self._mx, self.linalg, self.bool = mx, _Linalg(mx), mx.bool_
        for name in _TAKE_A_DEVICE:
            setattr(self, name, _without_device(getattr(mx, name)))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._mx, name)

    def asarray(self, x: Any, *, dtype: Any = None, device: Any = None, copy: Any = None) -> Any:
        """Return `x` as an array. MLX would share NumPy's memory, and read it only later."""
        if not isinstance(x, self._mx.array):
            return self._mx.array(np.asarray(x) if isinstance(x, np.generic) else x, dtype)
        return self._mx.asarray(x, dtype, copy=copy)

    def astype(self, x: Any, dtype: Any, *, copy: Any = True) -> Any:
        """Return `x` in `dtype`."""
        return x.astype(dtype)

    def clip(self, x: Any, min: Any = None, max: Any = None) -> Any:
        """Return `x` within the bounds that are given."""
        return x if min is None and max is None else self._mx.clip(x, min, max)

    def sum(self, x: Any, *, dtype: Any = None, **options: Any) -> Any:
        """Return the sum of `x`, computed in `dtype`."""
        return self._mx.sum(x if dtype is None else x.astype(dtype), **options)

    def sort(self, x: Any, *, axis: int = -1, descending: Any = False, stable: Any = True) -> Any:
        """Return `x` in order. MLX's sort is always stable."""
        return -self._mx.sort(-x, axis) if descending else self._mx.sort(x, axis)

    def argsort(
        self, x: Any, *, axis: int = -1, descending: Any = False, stable: Any = True
    ) -> Any:
        """Return the indices that sort `x`, as signed integers."""
        return self._mx.argsort(-x if descending else x, axis).astype(self._mx.int32)
