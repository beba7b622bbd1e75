"""Muon: momentum, made orthogonal."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from optimcore import tree
from optimcore.arrays import validation
from optimcore.arrays.namespace import Array, Scalar, array_namespace, device_of, is_complex
from optimcore.arrays.wording import brief
from optimcore.transforms import base, combining, masking, numerics, partitioning, scaling
from optimcore.transforms.adam import adamw
from optimcore.transforms.matrices import map_with_axes, matrix_view
from optimcore.transforms.newton_schulz import (
    PRECONDITIONINGS,
    STANDARD_COEFFICIENTS,
    checked_coefficients,
    checked_polynomials,
    orthogonalize,
)
from optimcore.transforms.weight_decay import add_decayed_weights
from optimcore.tree import Tree


class MuonDimensionNumbers(NamedTuple):
    """The axes of a weight's inputs and outputs. Any other axes number separate matrices."""

    reduction_axis: Sequence[int] | int = 0
    output_axis: Sequence[int] | int = 1


class MuonState(NamedTuple):
    """The number of updates, their average, and a record of the coefficients that `init` saw."""

    count: Scalar
    mu: Tree
    ns_coeffs: Array


@base.recorded
def scale_by_muon(
    ns_coeffs: Any = STANDARD_COEFFICIENTS,
    ns_steps: int = 5,
    beta: float = 0.95,
    eps: float = 1e-8,
    mu_dtype: Any = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: str = "frobenius",
    weight_dimension_numbers: Any = None,
) -> base.GradientTransformation:
    """Replace the average of each matrix's gradients by a nearly orthogonal matrix.

    ```
    m = beta * m + (1 - beta) * g
    X = m / (1 - beta**t)
    u = X / (|X| + eps)
    u = a u + b (u u') u + c (u u')**2 u    ns_steps times
    ```

    From Jordan et al., 2024, "Muon: an optimizer for hidden layers in neural networks".

    Args:
        ns_coeffs: `(a, b, c)`, one such row for each iteration, or a name: `"standard"`, `"dion"`,
            or `"polar_express"`, which converges as `ns_steps` grows (Amsel et al., 2025).
        ns_steps: The number of iterations. With rows or `"dion"`, it is only a limit.
        beta: The decay of `m`.
        eps: Added to the norm.
        mu_dtype: The dtype of `m`.
        nesterov: Whether to look ahead, as `scale_by_adam` does.
        adaptive: Whether to multiply by `<X, u>`, the dual norm (Bernstein and Newhouse, 2024).
        preconditioning: The norm: `"frobenius"`, `"spectral"`, `"schatten"` for Schatten's 4-norm,
            or `"aol"` to scale each row by itself (Boissin et al., 2025).
        weight_dimension_numbers: A `MuonDimensionNumbers`, a tree of them like the parameters, or a
            function that returns one. Without it, every parameter must be a matrix.
    """
    polynomials = checked_polynomials("ns_coeffs", ns_coeffs, ns_steps)
    beta = validation.decay_rate("beta", beta)
    eps = validation.non_negative("eps", eps)
    if preconditioning not in PRECONDITIONINGS:
        raise ValueError(
            f"preconditioning must be one of {PRECONDITIONINGS}, not {brief(preconditioning)}"
        )

    def init(params: Tree) -> MuonState:
        record = checked_coefficients("ns_coeffs", ns_coeffs)
        like = numerics.coordinate_zeros(params, ()) if tree.leaves(params) else np.zeros(())
        record = array_namespace(like).asarray(record, dtype=like.dtype, device=device_of(like))
        return MuonState(0, numerics.init_moment(params, mu_dtype), record)

    def direction(axes: MuonDimensionNumbers | None, x: Array) -> Array:
        if axes is None and x.ndim != 2:
            raise ValueError(
                f"scale_by_muon got an array of shape {tuple(x.shape)}, which is no matrix; give "
                "weight_dimension_numbers, or use muon, which leaves such arrays to AdamW"
            )
        view = matrix_view(x.shape, MuonDimensionNumbers() if x.ndim == 2 else axes)
        u = orthogonalize(x, view, polynomials, eps, preconditioning)
        if not adaptive:
            return u
        xp = array_namespace(x)
        return xp.sum((xp.conj(x) if is_complex(x) else x) * u) * u

    def update(updates: Tree, state: MuonState, params: Tree = None) -> tuple[Tree, MuonState]:
        count = state.count + 1
        mu = numerics.moving_average(state.mu, updates, beta)
        mu_hat = numerics.bias_correction(mu, beta, count + 1 if nesterov else count)
        if nesterov:
            mu_hat = numerics.moving_average(
                mu_hat, numerics.bias_correction(updates, beta, count), beta
            )
        updates = map_with_axes(direction, weight_dimension_numbers, mu_hat)
        return updates, state._replace(count=count, mu=tree.cast_like(mu, state.mu))

    return base.GradientTransformation(init, update)


def scale_by_shape(numbers: Any, consistent_rms: float | None) -> base.GradientTransformation:
    """Multiply by `sqrt(max(1, outputs / inputs))`, or `consistent_rms * sqrt(max(both))`."""

    def resized(axes: MuonDimensionNumbers, x: Array) -> Array:
        _, inputs, outputs = matrix_view(x.shape, axes).shape
        if consistent_rms is None:
            return numerics.times(math.sqrt(max(1, outputs / max(inputs, 1))), x)
        return numerics.times(consistent_rms * math.sqrt(max(inputs, outputs)), x)

    return base.without_state(lambda updates, params: map_with_axes(resized, numbers, updates))


@base.recorded
def muon(
    learning_rate: base.ScalarOrSchedule,
    ns_coeffs: Any = STANDARD_COEFFICIENTS,
    ns_steps: int = 5,
    beta: float = 0.95,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    weight_decay_mask: masking.MaskOrFn = None,
    mu_dtype: Any = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: str = "frobenius",
    adam_b1: float = 0.9,
    adam_b2: float = 0.999,
    adam_eps_root: float = 0.0,
    adam_weight_decay: float = 0.0,
    adam_learning_rate: base.ScalarOrSchedule | None = None,
    muon_weight_dimension_numbers: Any = None,
    consistent_rms: float | None = None,
) -> base.GradientTransformationExtraArgs:
    """Muon for the matrices, and AdamW for the other parameters.

    ```
    u = -learning_rate * (sqrt(max(1, outputs / inputs)) * scale_by_muon(g) + weight_decay * p)
    ```

    A matrix has a row for each input; the class `Muon` has PyTorch's layout, the other way round.
    From Jordan et al., 2024, "Muon: an optimizer for hidden layers in neural networks". The rate
    may be a schedule. Arguments not listed below are those of `scale_by_muon`.

    Args:
        eps: Added to Muon's norm, and to AdamW's root.
        weight_decay: The decay of the matrices.
        weight_decay_mask: Which of them decay, as for `masked`.
        mu_dtype: The dtype of both rules' momentum.
        nesterov: Whether both rules look ahead.
        adam_b1: The decay of AdamW's first moment.
        adam_b2: The decay of its second moment.
        adam_eps_root: Added under its root.
        adam_weight_decay: The decay of the other parameters.
        adam_learning_rate: Their rate, if it is not `learning_rate`.
        muon_weight_dimension_numbers: A tree like the parameters, with a `MuonDimensionNumbers` for
            Muon and `None` for AdamW, or a function that returns one.
        consistent_rms: If given, the root is replaced by this times `sqrt(max(inputs, outputs))`.
            0.2 suits AdamW's rates (Liu et al., 2025, "Muon is scalable for LLM training").
    """
    if consistent_rms is not None:
        consistent_rms = validation.non_negative("consistent_rms", consistent_rms)
    if adam_learning_rate is not None and not callable(adam_learning_rate):
        adam_learning_rate = validation.non_negative("adam_learning_rate", adam_learning_rate)
    by_rank = muon_weight_dimension_numbers is None
    numbers = MuonDimensionNumbers() if by_rank else muon_weight_dimension_numbers

    def label(axes: MuonDimensionNumbers | None, x: Array) -> str:
        is_chosen = getattr(x, "ndim", 0) == 2 if by_rank else axes is not None
        return "muon" if is_chosen else "adam"

    for_matrices = combining.chain(
        scale_by_muon(
            ns_coeffs,
            ns_steps,
            beta,
            eps,
            mu_dtype,
            nesterov=nesterov,
            adaptive=adaptive,
            preconditioning=preconditioning,
            weight_dimension_numbers=numbers,
        ),
        scale_by_shape(numbers, consistent_rms),
        add_decayed_weights(weight_decay, weight_decay_mask),
        scaling.scale_by_learning_rate(learning_rate),
    )
    for_others = adamw(
        learning_rate if adam_learning_rate is None else adam_learning_rate,
        validation.decay_rate("adam_b1", adam_b1),
        validation.decay_rate("adam_b2", adam_b2),
        eps,
        validation.non_negative("adam_eps_root", adam_eps_root),
        mu_dtype,
        validation.non_negative("adam_weight_decay", adam_weight_decay),
        nesterov=nesterov,
    )
    rules = {"muon": for_matrices, "adam": for_others}
    return partitioning.partition(rules, lambda params: map_with_axes(label, numbers, params))
