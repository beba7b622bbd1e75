"""Iterative linear algebra, on the arrays of any library.

`power_iteration` and `matrix_inverse_pth_root` decide in Python when to stop. Inside a rule that is
to be fused, run them through `call`.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from optimcore import tree
from optimcore.arrays import namespace, validation
from optimcore.arrays.namespace import Array, Scalar, array_namespace, astype
from optimcore.arrays.randomness import check_key, draw_like
from optimcore.transforms.numerics import add_scaled, dot, scaled
from optimcore.tree import Tree


def power_iteration(
    matrix: Array | Callable[[Tree], Tree],
    *,
    v0: Tree = None,
    num_iters: int = 100,
    error_tolerance: float = 1e-6,
    precision: Any = None,
    key: int | None = None,
) -> tuple[Scalar, Tree]:
    """Return the eigenvalue of the largest magnitude, and its unit vector: `v = A v / |A v|`.

    From von Mises and Pollaczek-Geiringer, 1929, "Praktische Verfahren der Gleichungsauflösung".

    Args:
        matrix: A square matrix, or a function that multiplies a tree by one.
        v0: The first vector. A function needs it; for a matrix it is random by default.
        num_iters: The most iterations.
        error_tolerance: The relative residual, `|A v - value * v| / |value|`, at which to stop.
        precision: JAX's setting for products. It is ignored.
        key: The seed of a random `v0`. The default is 0.
    """
    num_iters = validation.whole("num_iters", num_iters, minimum=1)
    error_tolerance = validation.non_negative("error_tolerance", error_tolerance)
    if callable(matrix):
        if v0 is None:
            raise ValueError("a matrix that is given as a function needs v0, the first vector")
        multiply = matrix
    else:
        square = namespace.at_least_float32(_square(matrix))
        multiply = partial(operator.matmul, square)
        if v0 is None:
            v0 = (
                2
                * draw_like(square[0, :], check_key("key", 0 if key is None else key), 0, "uniform")
                - 1
            )
    if _norm(v0) == 0:
        raise ValueError("v0 must not be zero")
    vector = _unit(v0, v0)
    product = multiply(vector)
    for _ in range(num_iters):
        vector = _unit(product, vector)
        product = multiply(vector)
        value = tree.vdot(vector, product)
        if _norm(add_scaled(product, -value, vector)) <= error_tolerance * float(abs(value)):
            break
    return value, _unit(product, vector)


def _norm(vector: Tree) -> float:
    return math.sqrt(float(dot(vector, vector)))


def _unit(vector: Tree, if_zero: Tree) -> Tree:
    norm = _norm(vector)
    return if_zero if norm == 0 else scaled(1 / norm, vector)


def _square(matrix: Array) -> Array:
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or matrix.shape[0] == 0:
        raise ValueError(f"matrix must be square and not empty, not of shape {tuple(matrix.shape)}")
    return matrix


def matrix_inverse_pth_root(
    matrix: Array,
    p: int,
    num_iters: int = 100,
    ridge_epsilon: float = 1e-6,
    error_tolerance: float = 1e-6,
    precision: Any = None,
) -> tuple[Array, Scalar]:
    """Return `A**(-1 / p)` by the coupled Newton iteration, and its error `max |M - I|`.

    ```
    T = ((p + 1) * I - M) / p
    H = H T
    M = T**p M
    ```

    `H` starts as a multiple of `I`, and `M` is always `H**p A`. From Guo and Higham, 2006, "A
    Schur-Newton method for the matrix pth root and its inverse".

    Args:
        matrix: A symmetric matrix with no negative eigenvalue.
        p: Which root to take.
        num_iters: The most iterations.
        ridge_epsilon: The share of the largest eigenvalue that is added to the diagonal.
        error_tolerance: The error at which to stop.
        precision: JAX's setting for products. It is ignored.
    """
    p = validation.whole("p", p, minimum=1)
    num_iters = validation.whole("num_iters", num_iters)
    ridge_epsilon = validation.non_negative("ridge_epsilon", ridge_epsilon)
    error_tolerance = validation.non_negative("error_tolerance", error_tolerance)
    xp, a = array_namespace(matrix), namespace.at_least_float32(_square(matrix))
    eye = xp.eye(a.shape[0], dtype=a.dtype, device=namespace.device_of(a))
    a = a + ridge_epsilon * max(float(abs(power_iteration(a)[0])), 1e-16) * eye
    # The iteration converges where the eigenvalues of M are in (0, p + 1).
    shrink = (1 + p) / (2 * xp.linalg.vector_norm(a)) if a.shape[0] > 1 else 1 / a[0, 0]
    root, m = shrink ** (1 / p) * eye, shrink * a
    error = xp.max(xp.abs(m - eye))
    for _ in range(num_iters):
        if error <= error_tolerance:
            break
        factor = ((p + 1) * eye - m) / p
        m = xp.linalg.matrix_power(factor, p) @ m
        last_error, error = error, xp.max(xp.abs(m - eye))
        if not error < 1.2 * last_error:  # Rounding has taken over.
            break
        root = root @ factor
    return astype(root, matrix.dtype), error


def nnls(A: Array, b: Array, iters: int, unroll: int | bool = 1, L: Scalar = None) -> Array:
    """Return the `x >= 0` that minimizes `|A x - b|`, by accelerated projected gradients.

    ```
    x = max(y - A' (A y - b) / L, 0)
    ```

    `y` is the last `x`, carried on by a growing momentum. From Polyak, 2015, "Projected gradient
    method for non-negative least square".

    Args:
        A: A matrix.
        b: A vector, or a matrix with one problem in each column.
        iters: The number of iterations.
        unroll: JAX's setting for loops. It is ignored.
        L: An upper bound on the eigenvalues of `A' A`. By default its norms give one.
    """
    iters = validation.whole("iters", iters)
    if A.ndim != 2 or b.ndim not in (1, 2) or b.shape[0] != A.shape[0]:
        raise ValueError(
            "A must be a matrix, and b a vector or a matrix with as many rows, "
            f"not of shapes {tuple(A.shape)} and {tuple(b.shape)}"
        )
    xp, a = array_namespace(A, b), namespace.at_least_float32(A)
    gram, target = a.mT @ a, a.mT @ namespace.at_least_float32(b)
    x = ahead = xp.zeros_like(target)
    if L is not None:
        L = validation.non_negative("L", L)
    elif gram.shape[0] > 0:
        L = xp.minimum(xp.linalg.vector_norm(gram), xp.max(xp.sum(xp.abs(gram), axis=0)))
    else:
        return x
    bound, weight = xp.where(L == 0, 1.0, L), 0.0
    for _ in range(iters):
        next_weight = (1 + math.sqrt(1 + 4 * weight**2)) / 2
        x, last = xp.maximum(ahead - (gram @ ahead - target) / bound, 0.0), x
        ahead, weight = x + (weight - 1) / next_weight * (x - last), next_weight
    return x
