"""Formulas that users might write, by name, as functions of `(xp, g, p)`."""

import numpy as np

IN_KERNELS = {
    "arithmetic": lambda xp, g, p: (1 - g) * p / (2 + p * p) - +g + -p,
    "roots": lambda xp, g, p: xp.sqrt(abs(g)) + (1 + p * p) ** -0.5 + xp.reciprocal(2 + g**2),
    "powers": lambda xp, g, p: g**3 / 9 + abs(p) ** 0.3 + 0.5**g + xp.square(g) / 9,
    "exponentials": lambda xp, g, p: xp.exp(-g * g) + xp.expm1(-abs(p)) + xp.tanh(g),
    "logarithms": lambda xp, g, p: xp.log(1 + g * g) - xp.log1p(abs(p)),
    "waves": lambda xp, g, p: xp.sin(g) * xp.cos(p),
    "rounding": lambda xp, g, p: xp.floor(3 * g) - xp.ceil(2 * g),
    "extremes": lambda xp, g, p: xp.maximum(g, p) + xp.minimum(g, 0.1) + xp.clip(p, -0.5, 0.5),
    "sign": lambda xp, g, p: xp.sign(g) + xp.sign(0 * p),
    "masks": lambda xp, g, p: xp.where((g > 0) & ~(p >= 0) | (g == p), g, 0.0) + (g != p) * p,
    "tests": lambda xp, g, p: xp.where(xp.isfinite(g / (g > 0)), g, p) * ~xp.isnan(xp.sqrt(g)),
    "casts": lambda xp, g, p: xp.astype(xp.astype(4 * g, xp.int32) * 2, g.dtype) + (p > 0),
    "fills": lambda xp, g, p: xp.ones_like(g) + xp.full_like(p, 0.25) + xp.zeros_like(g),
    "sums": lambda xp, g, p: g * xp.sum(p * g) / (1 + g.size) + xp.mean(p) + (g * g).mean(),
    "norms": lambda xp, g, p: g / xp.linalg.vector_norm(g) + p / xp.max(abs(p)) + xp.min(g),
    "counts": lambda xp, g, p: g * xp.any(g > 1) + p * xp.all(g < 2) + xp.count_nonzero(g > 0),
    "norm of a norm": lambda xp, g, p: g / xp.sum(abs(g - xp.mean(g)) + 1),
    "numpy functions": lambda xp, g, p: np.tanh(g) * np.sqrt(np.sum(p * p)) / (1 + np.abs(g).max()),
    "numpy scalar": lambda xp, g, p: np.float32(0.5) * g,
}

BETWEEN_KERNELS = {
    "axis sums": lambda xp, g, p: g / xp.sqrt(xp.mean(g * g, axis=0, keepdims=True) + 1),
    "sums of products": lambda xp, g, p: (
        xp.mean(0.5 * (g * p) + 1, axis=-1)[:, None] + xp.sum(2 + g * g, axis=0)
    ),
    "outer": lambda xp, g, p: xp.sum(g, axis=1)[:, None] * xp.max(p, axis=0)[None, :] / 9,
    "view of a parameter": lambda xp, g, p: p[::-1] * 0.5 + p.T.T + g,
    "reshape": lambda xp, g, p: xp.reshape(xp.reshape(g * 2, (-1,))[::-1], g.shape),
    "rare function": lambda xp, g, p: xp.atan2(g, p) + xp.round(g) + g % 0.3,
    "one element": lambda xp, g, p: g * p[0, 0],
    "captured": lambda xp, g, p: g * xp.arange(g.shape[1], dtype=g.dtype),
}

LINEAR_ALGEBRA = {
    "matmul": lambda xp, g, p: (g * 0.1) @ (g.mT @ p) * 0.1 + g,
    "several results": lambda xp, g, p: g / xp.linalg.svd(g, full_matrices=False)[1][0],
    "sort": lambda xp, g, p: xp.sort(g + p, axis=-1),
}
