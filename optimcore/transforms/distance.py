"""A rate for each array, from how far it has moved and how large its gradients were."""

from typing import Any, NamedTuple

import numpy as np

from optimcore import tree
from optimcore.arrays import validation
from optimcore.arrays.namespace import Array, Scalar, array_namespace, at_least_float32
from optimcore.transforms import base, numerics, ranges
from optimcore.transforms.complex import require_real
from optimcore.tree import Tree
from optimcore.tree.norms import wide_norm


class ScaleByDistanceOverGradientsState(NamedTuple):
    """Each array's greatest distance from its start, its sum of squared norms, and that start."""

    max_dist: Tree
    grad_sum_of_squares: Tree
    init_params: Tree


@base.recorded
def scale_by_distance_over_gradients(
    reps_rel: float = 1e-6,
    eps: float = 1e-8,
    param_dtype: Any = np.float32,
    global_scale: float = 1.0,
) -> base.GradientTransformation:
    """Choose each array's rate without tuning. Follow it with `scale(-1.0)` to descend.

    ```
    r = max(r, norm(p - p0)), from r = reps_rel * (1 + norm(p0))
    s = s + norm(g)**2
    u = global_scale * r / sqrt(s + eps) * g
    ```

    This is the layer-wise rule of Ivgi et al., 2023, "DoG is SGD's best friend: a parameter-free
    dynamic step size schedule".

    Args:
        reps_rel: The length of the first step, relative to the parameter's.
        eps: Added under the root.
        param_dtype: The dtype of `p0`, the copy of the initial parameters.
        global_scale: A factor on every step.
    """
    reps_rel = validation.non_negative("reps_rel", reps_rel)
    eps = validation.non_negative("eps", eps)
    global_scale = validation.real("global_scale", global_scale)

    def init(params: Tree) -> ScaleByDistanceOverGradientsState:
        require_real(params, "scale_by_distance_over_gradients")
        zeros = tree.map(numerics.init_statistic, params)
        radii = tree.cast_like(tree.map(lambda p: reps_rel * (1 + wide_norm(p)), params), zeros)
        start = tree.cast_like(numerics.copied(params), numerics.init_zeros(params, param_dtype))
        return ScaleByDistanceOverGradientsState(radii, zeros, start)

    def update(
        updates: Tree, state: ScaleByDistanceOverGradientsState, params: Tree = None
    ) -> tuple[Tree, ScaleByDistanceOverGradientsState]:
        base.require_params(params, "scale_by_distance_over_gradients")
        xp = array_namespace(updates)

        def farthest(r: Scalar, p: Array, start: Array) -> Scalar:
            return xp.maximum(r, wide_norm(at_least_float32(p) - at_least_float32(start)))

        def scaled(g: Array, r: Scalar, s: Scalar) -> Array:
            return numerics.times(global_scale * r / xp.sqrt(s + ranges.nonzero(eps, g)), g)

        updates = ranges.bounded(updates, state.grad_sum_of_squares, summed=True)
        radii = tree.map(farthest, state.max_dist, params, state.init_params)
        sums = tree.map(
            lambda s, g: ranges.capped(s + numerics.abs_square(wide_norm(g)), s),
            state.grad_sum_of_squares,
            updates,
        )
        new_state = ScaleByDistanceOverGradientsState(radii, sums, state.init_params)
        return tree.map(scaled, updates, radii, sums), tree.cast_like(new_state, state)

    return base.GradientTransformation(init, update)
