"""Curvature of a loss: Hessian-vector products, and the diagonals of the Hessian and the Fisher.

A flat vector holds the leaves of the parameters in turn, the keys of dicts sorted, each by rows.
"""

from collections.abc import Callable
from typing import TypeAlias

from optimcore import tree
from optimcore.arrays.namespace import Array, Scalar, array_namespace, astype, device_of, is_array
from optimcore.transforms.flattening import as_vector, cut_like
from optimcore.tree import Tree
from optimcore.utilities.user_functions import derivative, float_arrays, shaped_like

__all__ = ["fisher_diag", "hessian_diag", "hvp"]

LossFn: TypeAlias = Callable[[Tree, Array, Array], Scalar]
GradFn: TypeAlias = Callable[[Tree, Array, Array], Tree]
HvpFn: TypeAlias = Callable[[Tree, Tree, Array, Array], Tree]

_HVP_FN = (
    "(params, vector, inputs, targets) returns the Hessian times the vector, both trees like params"
)
_GRAD_FN = "(params, inputs, targets) returns the gradient, a tree like params"


def hvp(
    loss: LossFn | None,
    v: Array,
    params: Tree,
    inputs: Array,
    targets: Array,
    *,
    hvp_fn: HvpFn | None = None,
) -> Tree:
    """Return `H v`, where `H` is the Hessian of the loss, as a tree like `params`.

    Args:
        loss: The function that optax would differentiate. It is not used.
        v: A flat vector, with one element for each of `params`.
        params: Where the Hessian is taken.
        inputs: Passed to `hvp_fn`.
        targets: Passed to `hvp_fn`.
        hvp_fn: `hvp_fn(params, vector, inputs, targets)` returns the product; it and `vector` are
            trees like `params`. It is required.
    """
    product = derivative("hvp", "hvp_fn", hvp_fn, _HVP_FN)
    params = float_arrays("params", params)
    if not is_array(v):
        raise TypeError(
            f"v must be one flat array, not a {type(v).__name__}; concatenate the flattened leaves"
        )
    flat = shaped_like("v, a flat vector as long as params,", v, as_vector(params))
    vector = tree.cast_like(cut_like(flat, params), params)
    return shaped_like("the result of hvp_fn", product(params, vector, inputs, targets), params)


def hessian_diag(
    loss: LossFn | None,
    params: Tree,
    inputs: Array,
    targets: Array,
    *,
    hvp_fn: HvpFn | None = None,
) -> Array:
    """Return the exact diagonal of the Hessian, `(H e_i)_i` for unit vectors `e_i`, flat.

    It takes one product for each element of `params`. For a large model there is
    `contrib.hutchinson_estimator_diag_hessian`. The arguments mean what they do for `hvp`.
    """
    derivative("hessian_diag", "hvp_fn", hvp_fn, _HVP_FN)
    params = float_arrays("params", params)
    xp = array_namespace(params)
    diagonal = xp.zeros_like(as_vector(params))
    positions = xp.arange(diagonal.shape[0], device=device_of(diagonal))
    for position in range(diagonal.shape[0]):
        here = positions == position
        column = hvp(loss, astype(here, diagonal.dtype), params, inputs, targets, hvp_fn=hvp_fn)
        diagonal = xp.where(here, as_vector(column), diagonal)
    return diagonal


def fisher_diag(
    negative_log_likelihood: LossFn | None,
    params: Tree,
    inputs: Array,
    targets: Array,
    *,
    grad_fn: GradFn | None = None,
) -> Array:
    """Return `g**2`, flat, where `g` is the gradient of the negative log-likelihood.

    That is the diagonal of the empirical Fisher matrix with the whole batch as one observation.
    For the usual mean over examples, call it on each and average.

    Args:
        negative_log_likelihood: The function that optax would differentiate. It is not used.
        params: Where the gradient is taken.
        inputs: Passed to `grad_fn`.
        targets: Passed to `grad_fn`.
        grad_fn: `grad_fn(params, inputs, targets)` returns a tree like `params`. It is required.
    """
    gradient = derivative("fisher_diag", "grad_fn", grad_fn, _GRAD_FN)
    params = float_arrays("params", params)
    grads = shaped_like("the result of grad_fn", gradient(params, inputs, targets), params)
    return array_namespace(grads).square(as_vector(grads))
