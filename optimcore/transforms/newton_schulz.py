"""The Newton-Schulz iteration, which takes the singular values of a matrix towards 1."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, TypeAlias

from optimcore.arrays import control, validation
from optimcore.arrays.autodiff import norm_from, untracked
from optimcore.arrays.namespace import Array, Scalar, array_namespace, at_least_float32, device_of
from optimcore.arrays.wording import brief
from optimcore.transforms import ranges
from optimcore.transforms.matrices import MatrixView, adjoint, finite_part
from optimcore.transforms.numerics import times

Polynomials: TypeAlias = tuple[tuple[Scalar, ...], ...]
"""The coefficients `(a, b, c)` of each iteration."""

STANDARD_COEFFICIENTS = (3.4445, -4.775, 2.0315)
PRECONDITIONINGS = ("frobenius", "spectral", "aol", "schatten")

_DION = (
    (4.0848, -6.8946, 2.927),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)
# Amsel et al., 2025, algorithm 1. As a margin for rounding, they divide the argument of each
# polynomial but the last by 1.01, and the normalized matrix once more.
_POLAR_EXPRESS = tuple(
    (a / margin, b / margin**3, c / margin**5)
    for a, b, c, margin in (
        (8.28721201814563, -23.595886519098837, 17.300387312530933, 1.01**2),
        (4.107059111542203, -2.9478499167379106, 0.5448431082926601, 1.01),
        (3.9486908534822946, -2.908902115962949, 0.5518191394370137, 1.01),
        (3.3184196573706015, -2.488488024314874, 0.51004894012372, 1.01),
        (2.300652019954817, -1.6689039845747493, 0.4188073119525673, 1.01),
        (1.891301407787398, -1.2679958271945868, 0.37680408948524835, 1.01),
        (1.8750014808534479, -1.2500016453999487, 0.3750001645474248, 1.01),
        (1.875, -1.25, 0.375, 1.0),
    )
)
_NAMED = {"standard": STANDARD_COEFFICIENTS, "dion": _DION, "polar_express": _POLAR_EXPRESS}

_LEAST_NORM = 1e-4

MOST_NS_STEPS = 10_000


def _is_table(coefficients: Any) -> bool:
    """Whether `coefficients` has a row for each iteration, rather than one for all."""
    first = coefficients[0]
    return isinstance(first, tuple | list) or getattr(first, "ndim", 0) > 0


def checked_coefficients(name: str, coefficients: Any) -> tuple[Any, ...]:
    """Check the argument `name`, and return its numbers: one row, or a table of rows."""
    if isinstance(coefficients, str):
        if coefficients not in _NAMED:
            raise ValueError(
                f"{name} must be numbers or in {list(_NAMED)}, not {brief(coefficients)}"
            )
        return _NAMED[coefficients]
    try:
        rows = [tuple(row) for row in (coefficients if _is_table(coefficients) else [coefficients])]
    except (TypeError, LookupError):
        rows = []
    if not rows or any(len(row) != 3 for row in rows):
        raise ValueError(
            f"{name} must be 3 numbers, or 3 for each iteration, not {brief(coefficients)}"
        )
    table = tuple(tuple(validation.real(name, number) for number in row) for row in rows)
    return table if _is_table(coefficients) else table[0]


def checked_polynomials(name: str, coefficients: Any, steps: int) -> Polynomials:
    """Check the argument `name` and `ns_steps`, and return a row for each iteration."""
    steps = validation.whole("ns_steps", steps, maximum=MOST_NS_STEPS)
    rows = checked_coefficients(name, coefficients)
    if rows is _POLAR_EXPRESS:  # Each row is the best next one, so it can stop anywhere.
        return (rows + rows[-1:] * steps)[:steps]
    if not _is_table(rows):
        return (rows,) * steps
    if len(rows) > max(steps, 1):
        raise ValueError(f"{name} has {len(rows)} rows, so ns_steps must be as many, not {steps}")
    return rows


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
    # A fused step gains nothing by tracing into matrix products, but its kernels can take a sum.
    if preconditioning != "frobenius":
        return control.call(_precondition_and_iterate, x, view, polynomials, eps, preconditioning)
    xp, (x, unit) = array_namespace(x), _in_units(x, view.axes)
    norm = _frobenius(x, view.axes)
    norm = xp.maximum(norm, eps / unit) if eps_is_floor else norm + eps / unit
    return control.call(_iterate, _divided(x, norm), view, polynomials)


def _reduced(reduction: Callable[..., Array], x: Array, axes: tuple[int, ...]) -> Array:
    """Return a value for each matrix. A lone one gets a scalar, which needs no pass of its own."""
    return reduction(x, axis=axes, keepdims=x.ndim > len(axes))


def _in_units(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """Return `x / unit` and `unit`, so that no square overflows and the norm cannot vanish."""
    xp = array_namespace(x)
    peak = _reduced(xp.max, xp.abs(untracked(x)), axes)
    unit = xp.maximum(peak / 4, ranges.smallest_normal(x))  # Its reciprocal is normal too.
    return x / unit, unit


def _frobenius(x: Array, axes: tuple[int, ...] = (-2, -1)) -> Array:
    xp = array_namespace(x)
    return norm_from(_reduced(xp.sum, xp.abs(x) ** 2, axes))


def _divided(x: Array, norm: Array) -> Array:
    return x / array_namespace(x).where(norm == 0, 1.0, norm)


@control.takes_stacks
def _iterate(x: Array, view: MatrixView, polynomials: Polynomials) -> Array:
    return view.unfold(_iterated(view.fold(x), polynomials))


@control.takes_stacks
def _precondition_and_iterate(
    x: Array, view: MatrixView, polynomials: Polynomials, eps: Scalar, preconditioning: str
) -> Array:
    xp, (x, unit) = array_namespace(x), _in_units(view.fold(x), (-2, -1))
    if preconditioning == "spectral":
        norm = xp.linalg.svdvals(finite_part(x))[..., :1, None]
        return view.unfold(_iterated(_divided(x, norm + eps / unit), polynomials))
    gram = _gram(x)
    by_rows = preconditioning == "aol"
    bound = xp.sum(xp.abs(gram), axis=-1, keepdims=True) if by_rows else _frobenius(gram)
    least = xp.maximum(_LEAST_NORM / unit, ranges.nonzero_root(0.0, x))
    rows = 1 / xp.maximum(norm_from(bound), least)
    columns = xp.matrix_transpose(rows)
    x = x * (columns if _is_tall(x) else rows)
    return view.unfold(_iterated(x, polynomials, gram * rows * columns))


def _is_tall(x: Array) -> bool:
    return bool(x.shape[-2] > x.shape[-1])


def _gram(x: Array) -> Array:
    """Return the smaller Gram matrix. BLAS does half the work for a product of this form."""
    return adjoint(x) @ x if _is_tall(x) else x @ adjoint(x)


def _iterated(x: Array, polynomials: Polynomials, gram: Array | None = None) -> Array:
    """Apply each `Z = a + b G + c G**2`, where `G` is the Gram matrix.

    `Z X` has the Gram matrix `Z G Z`, so a run of iterations needs `X` only at its two ends.
    """
    xp, side = array_namespace(x), min(x.shape[-2:])
    identity = xp.eye(side, dtype=x.dtype, device=device_of(x))

    def factor(gram: Array, a: Scalar, b: Scalar, c: Scalar) -> Array:
        return times(c, _gram(gram)) + times(b, gram) + times(a, identity)

    for first, *others in _runs(polynomials, x.shape):
        gram = _gram(x) if gram is None else gram
        product = z = factor(gram, *first)
        for row in others:
            gram = z @ gram @ adjoint(z)
            z = factor(gram, *row)
            product = z @ product
        x, gram = x @ adjoint(product) if _is_tall(x) else product @ x, None
    return x


def _runs(polynomials: Polynomials, shape: tuple[int, ...]) -> list[Polynomials]:
    """Divide the iterations into runs, each of which starts from the Gram matrix of `X` itself.

    Staying in the small space takes 3 `short**3` multiplications, and a restart 1.5 `short**2 *
    long`. But each iteration there multiplies the rounding in the Gram matrix by `a**2`, and a
    negative eigenvalue grows without bound. So a run has two iterations. The last may have three,
    as nothing after it magnifies its error, unless it is also the first, whose `a` are largest.
    """
    (short, long), count = sorted(shape[-2:]), len(polynomials)
    starts = range(0, count - 1 if count > 3 else count, 2) if long > 2 * short else range(count)
    return [polynomials[start:end] for start, end in pairwise([*starts, count])]
