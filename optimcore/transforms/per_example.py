"""Clipping of each example's gradient before the sum, as differential privacy needs."""

import math

from optimcore import tree
from optimcore.arrays import pytrees, validation
from optimcore.arrays.autodiff import norm_from
from optimcore.arrays.namespace import Array, Scalar, array_namespace, astype, widest_float
from optimcore.transforms.numerics import abs_square, times
from optimcore.tree import Tree


def per_example_global_norm_clip(grads: Tree, l2_norm_clip: float) -> tuple[Tree, Array]:
    """Clip and add the examples' gradients: `sum(g[i] * min(1, l2_norm_clip / norm(g[i])))`.

    From Abadi et al., 2016, "Deep learning with differential privacy".

    Args:
        grads: A tree of arrays whose first axis runs over the examples.
        l2_norm_clip: The largest norm of one example's gradient, over the whole tree.

    Returns:
        The sum, without the first axis, and the number of examples that were clipped.
    """
    limit = _check_limit("l2_norm_clip", l2_norm_clip)
    _check_batch(grads)
    return _clipped_sum(grads, limit)


def per_example_layer_norm_clip(
    grads: Tree, global_l2_norm_clip: float, uniform: bool = True
) -> tuple[Tree, Tree]:
    """Clip and add the examples' gradients, each array to `global_l2_norm_clip * sqrt(share)`.

    The shares add up to 1, so no example's whole gradient passes the global limit. From McMahan et
    al., 2018, "Learning differentially private recurrent language models".

    Args:
        grads: A tree of arrays whose first axis runs over the examples.
        global_l2_norm_clip: The largest norm of one example's gradient, over the whole tree.
        uniform: Whether the arrays have equal shares. Otherwise they go by size.

    Returns:
        The sum, without the first axis, and a tree of the numbers of examples that were clipped.
    """
    limit = _check_limit("global_l2_norm_clip", global_l2_norm_clip)
    _check_batch(grads)
    leaves, structure = pytrees.flatten(grads)
    weights = [1 if uniform else math.prod(g.shape[1:]) for g in leaves]
    total = max(sum(weights), 1)
    results = [
        _clipped_sum(g, limit * math.sqrt(weight / total))
        for g, weight in zip(leaves, weights, strict=True)
    ]
    sums, counts = zip(*results, strict=True)
    return structure.unflatten(sums), structure.unflatten(counts)


def _check_limit(name: str, value: float) -> Scalar:
    return validation.real(name, value, "a number, 0 or more", lambda x: x >= 0)


def _check_batch(grads: Tree) -> None:
    shapes = [tuple(getattr(g, "shape", ())) for g in tree.leaves(grads)]
    if () in shapes or len({shape[0] for shape in shapes}) != 1:
        raise ValueError(
            "grads must be arrays whose first axis runs over the same batch of examples, "
            f"but their shapes are {shapes}"
        )


def _clipped_sum(grads: Tree, limit: Scalar) -> tuple[Tree, Array]:
    xp = array_namespace(grads)

    def squared_norms(g: Array) -> Array:
        rows = xp.reshape(g, (g.shape[0], math.prod(g.shape[1:])))
        return xp.sum(abs_square(astype(xp.abs(rows), widest_float(g))), axis=1)

    norms = norm_from(sum(map(squared_norms, tree.leaves(grads))))
    too_large = norms > limit
    factors = xp.where(too_large, limit / xp.where(too_large, norms, 1.0), 1.0)

    def weighted_sum(g: Array) -> Array:
        return xp.sum(times(xp.reshape(factors, (g.shape[0],) + (1,) * (g.ndim - 1)), g), axis=0)

    return tree.map(weighted_sum, grads), xp.count_nonzero(too_large)
