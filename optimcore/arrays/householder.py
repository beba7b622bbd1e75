"""QR decomposition of stacks of real matrices, at the speed of matrix products."""

import numpy as np

from optimcore.arrays.namespace import Array, array_namespace

# Columns are reflected in blocks of the first width, and those in blocks of the next.
_WIDTHS = (128, 32)


def orthonormalized(x: Array) -> Array:
    """Return the `Q` of a square matrix's QR decomposition.

    NumPy's works in float64 whatever it is given, and takes several times as long. SciPy's has
    another pool of threads, which fights with NumPy's for the cores.
    """
    if type(x) is not np.ndarray or x.shape[-1] <= _WIDTHS[0]:
        return array_namespace(x).linalg.qr(x)[0]
    result = np.zeros(x.shape, x.dtype)
    for index in np.ndindex(x.shape[:-2]):
        q = result[index]
        np.fill_diagonal(q, 1)
        for start, vectors, weights in reversed(_blocks(x[index].copy(), _WIDTHS)):
            q[start:, start:] -= vectors @ (weights @ (vectors.T @ q[start:, start:]))
    return result


def _blocks(a: Array, widths: tuple[int, ...]) -> list[tuple[int, Array, Array]]:
    """Return each block's first row, and its reflection `I - V T V'` as `V` and `T`. Spoil `a`."""
    blocks = []
    for start in range(0, a.shape[1], widths[0]):
        stop = start + widths[0]
        vectors, weights = _reflection(a[start:, start:stop], widths[1:])
        a[start:, stop:] -= vectors @ (weights.T @ (vectors.T @ a[start:, stop:]))
        blocks.append((start, vectors, weights))
    return blocks


def _reflection(panel: Array, widths: tuple[int, ...]) -> tuple[Array, Array]:
    width = panel.shape[1]
    if widths:
        vectors, scales = np.zeros(panel.shape, panel.dtype), np.zeros(width, panel.dtype)
        for start, part, weights in _blocks(panel.copy(), widths):
            vectors[start:, start : start + len(weights)] = part
            scales[start : start + len(weights)] = weights.diagonal()
    else:
        packed, scales = np.linalg.qr(panel, mode="raw")
        vectors = packed.T
        vectors[:width] = np.tril(vectors[:width], -1) + np.eye(width)
    overlaps = scales[:, None] * np.triu(vectors.T @ vectors, 1)
    return vectors, np.linalg.solve(overlaps + np.eye(width, dtype=panel.dtype), np.diag(scales))
