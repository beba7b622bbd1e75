"""The Newton-Schulz iteration, which takes the singular values of a matrix towards 1."""

from typing import Any, TypeAlias

from optimcore.arrays import control, validation
from optimcore.arrays.autodiff import norm_from
from optimcore.arrays.namespace import Array, Scalar, array_namespace, at_least_float32
from optimcore.arrays.wording import brief
from optimcore.transforms import ranges
from optimcore.transforms.matrices import MatrixView, adjoint, finite_part
from optimcore.transforms.numerics import times

Polynomials: TypeAlias = tuple[tuple[Scalar, ...], ...]
"""The coefficients `(a, b, c)` of each iteration."""

STANDARD_COEFFICIENTS = (3.4445, -4.775, 2.0315)
PRECONDITIONINGS = ("frobenius", "spectral", "aol", "schatten")

_LEAST_NORM = 1e-4

MOST_NS_STEPS = 10_000


def is_table(coefficients: Any) -> bool:
    """Whether `coefficients` has a row for each iteration, rather than one for all."""
    first = coefficients[0]
    return isinstance(first, tuple | list) or getattr(first, "ndim", 0) > 0


def checked_polynomials(name: str, coefficients: Any, steps: int) -> Polynomials:
    """Check the argument `name`, and return its rows: one, or at most `steps`."""
    steps = validation.whole("ns_steps", steps, maximum=MOST_NS_STEPS)
    try:
        rows = [tuple(row) for row in (coefficients if is_table(coefficients) else [coefficients])]
    except (TypeError, IndexError):
        rows = []
    if not rows or any(len(row) != 3 for row in rows):
        raise ValueError(
            f"{name} must be 3 numbers, or 3 for each iteration, not {brief(coefficients)}"
        )
    if len(rows) > max(steps, 1):
        raise ValueError(f"{name} has {len(rows)} rows, so ns_steps must be as many, not {steps}")
    return tuple(tuple(validation.real(name, number) for number in row) for row in rows)


def orthogonalize(
    x: Array,
    view: MatrixView,
    polynomials: Polynomials,
    eps: Scalar,
    preconditioning: str = "frobenius",
    eps_is_floor: bool = False,
) -> Array:
    """Normalize each matrix, then repeat `X = a X + b (X X') X + c (X X')**2 X`.

    With `eps_is_floor`, the divisor is `max(norm, eps)`, as in PyTorch, and not `norm + eps`.
    """
    x = at_least_float32(x)
    if 0 in view.shape:
        return x
    # Matrix products dominate the iteration, so a fused step gains nothing by tracing into it.
    return control.call(_orthogonalize, x, view, polynomials, eps, preconditioning, eps_is_floor)


def _orthogonalize(
    x: Array,
    view: MatrixView,
    polynomials: Polynomials,
    eps: Scalar,
    preconditioning: str,
    eps_is_floor: bool,
) -> Array:
    xp, x = array_namespace(x), view.fold(x)
    is_tall = x.shape[1] > x.shape[2]  # The Gram matrix of the shorter side is the cheaper.
    if is_tall:
        x = xp.matrix_transpose(x)
    # In units of each matrix's largest element, no square overflows and the norm cannot vanish.
    # A power of two rounds nothing.
    peak = xp.max(xp.abs(x), axis=(1, 2), keepdims=True)
    unit = 2 ** xp.floor(xp.log2(xp.maximum(peak / 2, ranges.smallest_normal(x))))
    x, gram = x / unit, None
    if preconditioning in ("frobenius", "spectral"):
        is_spectral = preconditioning == "spectral"
        norm = xp.linalg.svdvals(finite_part(x))[:, :1, None] if is_spectral else _frobenius(x)
        norm = xp.maximum(norm, eps / unit) if eps_is_floor else norm + eps / unit
        x = x / xp.where(norm == 0, 1.0, norm)
    else:
        gram = x @ adjoint(x)
        by_rows = preconditioning == "aol"
        bound = xp.sum(xp.abs(gram), axis=-1, keepdims=True) if by_rows else _frobenius(gram)
        least = xp.maximum(_LEAST_NORM / unit, ranges.nonzero_root(0.0, x))
        shrink = 1 / xp.maximum(norm_from(bound), least)
        x, gram = x * shrink, gram * shrink * xp.matrix_transpose(shrink)
    for iteration, (a, b, c) in enumerate(polynomials):
        if gram is None or iteration > 0:
            gram = x @ adjoint(x)
        x = times(a, x) + (times(b, gram) + times(c, gram @ gram)) @ x
    return view.unfold(xp.matrix_transpose(x) if is_tall else x)


def _frobenius(stack: Array) -> Array:
    return array_namespace(stack).linalg.matrix_norm(stack, keepdims=True)
