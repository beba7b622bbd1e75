"""DoG and DoWG: gradient descent whose rate is the distance travelled over the gradients seen."""

from typing import Literal, NamedTuple

from optimcore import tree
from optimcore.arrays import validation
from optimcore.arrays.autodiff import norm_from
from optimcore.arrays.namespace import Array, Scalar, array_namespace
from optimcore.arrays.wording import brief
from optimcore.transforms import base, combining, masking, ranges, scaling
from optimcore.transforms.numerics import copied, difference, init_scalar, ratio, scaled
from optimcore.transforms.weight_decay import add_decayed_weights
from optimcore.tree import Tree
from optimcore.tree.norms import global_norm

InitStep = tuple[Literal["distance", "learning_rate", "heuristic"], float]


class DoGState(NamedTuple):
    """Whether no step was taken, the start, the farthest distance, the sum of squared norms."""

    is_init_step: Scalar
    init_params: Tree
    max_dist: Array
    sum_sq_norm_grads: Array


class DoWGState(NamedTuple):
    """The start, the weighted sum of squared norms, and the square of the farthest distance."""

    init_params: Tree
    weighted_sq_norm_grads: Array
    estim_sq_dist: Array


@base.recorded
def dog(
    learning_rate: base.ScalarOrSchedule = 1.0,
    init_step: InitStep = ("heuristic", 1e-6),
    eps: float = 1e-8,
    weight_decay: float | None = None,
    mask: masking.MaskOrFn = None,
) -> base.GradientTransformationExtraArgs:
    """Distance over gradients.

    ```
    r = max(r, norm(p - p0))
    G = G + norm(g)**2
    u = -learning_rate * r / sqrt(G + eps) * g
    ```

    From Ivgi et al., 2023, "DoG is SGD's best friend: a parameter-free dynamic step size schedule".

    Args:
        learning_rate: A number or a schedule.
        init_step: How to begin. `("distance", x)` starts `r` at `x`, and `("heuristic", x)` at
            `x * (1 + norm(p0))`. `("learning_rate", x)` starts it at 0, and takes `x` for the first
            `r / sqrt(G + eps)`.
        eps: Added under the root.
        weight_decay: The strength of an L2 penalty, if any.
        mask: Which parameters decay, as for `masked`.
    """
    return combining.chain(
        _penalty(weight_decay, mask),
        _scale_by_dog(init_step, eps),
        scaling.scale_by_learning_rate(learning_rate),
    )


def _scale_by_dog(init_step: InitStep, eps: float) -> base.GradientTransformation:
    is_pair = isinstance(init_step, tuple | list) and len(init_step) == 2
    if not is_pair or init_step[0] not in ("distance", "learning_rate", "heuristic"):
        raise ValueError(
            "init_step must be a pair of 'distance', 'learning_rate' or 'heuristic' and a number, "
            f"not {brief(init_step)}"
        )
    kind, size = init_step[0], validation.positive("init_step[1]", init_step[1])
    eps = validation.non_negative("eps", eps)

    def init(params: Tree) -> DoGState:
        start = copied(params)
        distance = 0.0 if kind == "learning_rate" else size
        if kind == "heuristic":
            distance = size * (1 + global_norm(start))
        return DoGState(True, start, init_scalar(params, distance), init_scalar(params))

    def update(updates: Tree, state: DoGState, params: Tree = None) -> tuple[Tree, DoGState]:
        base.require_params(params, "dog")
        xp = array_namespace(updates)
        updates = ranges.bounded(updates, state.init_params, summed=True)
        distance = norm_from(tree.norm(difference(params, state.init_params), squared=True))
        farthest = xp.maximum(state.max_dist, distance)
        total = state.sum_sq_norm_grads + tree.norm(updates, squared=True)
        total = ranges.capped(total, state.sum_sq_norm_grads)
        rate = ratio(farthest, xp.sqrt(total + eps))
        if kind == "learning_rate":
            # Zero gradients at the start leave no distance, from which the rate could never grow.
            rate = xp.where(state.is_init_step, size, xp.where(farthest == 0, size, rate))
        new_state = DoGState(False, state.init_params, farthest, total)
        return scaled(rate, updates), tree.cast_like(new_state, state)

    return base.GradientTransformation(init, update)


@base.recorded
def dowg(
    learning_rate: base.ScalarOrSchedule = 1.0,
    init_estim_sq_dist: float | None = None,
    eps: float = 1e-4,
    weight_decay: float | None = None,
    mask: masking.MaskOrFn = None,
) -> base.GradientTransformationExtraArgs:
    """Distance over weighted gradients.

    ```
    R = max(R, norm(p - p0)**2)
    G = G + R * norm(g)**2
    u = -learning_rate * R / (sqrt(G) + eps) * g
    ```

    From Khaled et al., 2023, "DoWG unleashed: an efficient universal parameter-free gradient
    descent method". Arguments not listed below are those of `dog`.

    Args:
        init_estim_sq_dist: The first `R`. By default `eps`.
        eps: Added to the root.
    """
    return combining.chain(
        _penalty(weight_decay, mask),
        _scale_by_dowg(init_estim_sq_dist, eps),
        scaling.scale_by_learning_rate(learning_rate),
    )


def _scale_by_dowg(first: float | None, eps: float) -> base.GradientTransformation:
    eps = validation.non_negative("eps", eps)
    first = eps if first is None else validation.positive("init_estim_sq_dist", first)

    def init(params: Tree) -> DoWGState:
        return DoWGState(copied(params), init_scalar(params), init_scalar(params, first))

    def update(updates: Tree, state: DoWGState, params: Tree = None) -> tuple[Tree, DoWGState]:
        base.require_params(params, "dowg")
        xp = array_namespace(updates)
        updates = ranges.bounded(updates, state.init_params, summed=True)
        distance = tree.norm(difference(params, state.init_params), squared=True)
        farthest = xp.maximum(state.estim_sq_dist, distance)
        total = state.weighted_sq_norm_grads + farthest * tree.norm(updates, squared=True)
        total = ranges.capped(total, state.weighted_sq_norm_grads)
        updates = scaled(ratio(farthest, xp.sqrt(total) + eps), updates)
        return updates, tree.cast_like(DoWGState(state.init_params, total, farthest), state)

    return base.GradientTransformation(init, update)


def _penalty(weight_decay: float | None, mask: masking.MaskOrFn) -> base.GradientTransformation:
    return scaling.identity() if weight_decay is None else add_decayed_weights(weight_decay, mask)
