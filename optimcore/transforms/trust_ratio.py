"""Steps in proportion to the norm of each parameter."""

from optimcore import tree, validation
from optimcore.namespace import Array, Scalar, array_namespace, is_known_zero
from optimcore.transforms.adam import scale_by_adam
from optimcore.transforms.base import (
    EmptyState,
    GradientTransformation,
    GradientTransformationExtraArgs,
    ScalarOrSchedule,
    init_empty_state,
    require_params,
)
from optimcore.transforms.clipping import wide_norm
from optimcore.transforms.combining import chain
from optimcore.transforms.masking import MaskOrFn
from optimcore.transforms.moments import times
from optimcore.transforms.scaling import scale_by_learning_rate
from optimcore.transforms.weight_decay import add_decayed_weights
from optimcore.tree import Tree


def scale_by_trust_ratio(
    min_norm: float = 0.0, trust_coefficient: float = 1.0, eps: float = 0.0
) -> GradientTransformation:
    """Scale each array: `u = g * trust_coefficient * norm(p) / (norm(g) + eps)`.

    Where either norm is zero, `u = g`. From You et al., 2017, "Large batch training of
    convolutional networks".

    Args:
        min_norm: A floor under both norms.
        trust_coefficient: The norm of the result, as a share of the parameter's.
        eps: Added to the norm of `g`.
    """
    min_norm = validation.non_negative("min_norm", min_norm)
    trust_coefficient = validation.non_negative("trust_coefficient", trust_coefficient)
    eps = validation.non_negative("eps", eps)

    def update(updates: Tree, state: EmptyState, params: Tree = None) -> tuple[Tree, EmptyState]:
        require_params(params, "scale_by_trust_ratio")
        xp = array_namespace(updates)

        def norm(x: Array) -> Scalar:
            return wide_norm(x) if is_known_zero(min_norm) else xp.maximum(wide_norm(x), min_norm)

        def scaled(g: Array, p: Array) -> Array:
            update_norm, param_norm = norm(g), norm(p)
            undefined = xp.logical_or(update_norm == 0, param_norm == 0)
            trusted = xp.where(undefined, 1.0, trust_coefficient * param_norm)
            return times(trusted / xp.where(undefined, 1.0, update_norm + eps), g)

        return tree.map(scaled, updates, params), state

    return GradientTransformation(init_empty_state, update)


def lamb(
    learning_rate: ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-6,
    eps_root: float = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: MaskOrFn = None,
) -> GradientTransformationExtraArgs:
    """LAMB: `r = scale_by_adam(g) + weight_decay * p`, `u = -learning_rate * r * |p| / |r|`.

    From You et al., 2020, "Large batch optimization for deep learning: training BERT in 76
    minutes". The norms are those of each array.

    Args:
        learning_rate: A number or a schedule.
        b1: The decay of the first moment.
        b2: The decay of the second moment.
        eps: Added to the root of the second moment.
        eps_root: Added under that root.
        weight_decay: A number or a schedule.
        mask: Which parameters decay, as for `masked`.
    """
    return chain(
        scale_by_adam(b1, b2, eps, eps_root),
        add_decayed_weights(weight_decay, mask),
        scale_by_trust_ratio(),
        scale_by_learning_rate(learning_rate),
    )
