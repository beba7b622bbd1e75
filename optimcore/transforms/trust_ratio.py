"""Steps in proportion to the norm of each parameter."""

from functools import partial

from optimcore import tree
from optimcore.arrays import control, validation
from optimcore.arrays.namespace import Array, Scalar, array_namespace, is_known_zero
from optimcore.transforms import base, combining, masking, numerics, scaling
from optimcore.transforms.adam import scale_by_adam
from optimcore.transforms.momentum import trace
from optimcore.transforms.weight_decay import add_decayed_weights, add_share_of_weights
from optimcore.tree import Tree
from optimcore.tree.norms import wide_norm


@base.recorded
def scale_by_trust_ratio(
    min_norm: float = 0.0, trust_coefficient: float = 1.0, eps: float = 0.0
) -> base.GradientTransformation:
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

    def update(updates: Tree, params: Tree) -> Tree:
        base.require_params(params, "scale_by_trust_ratio")
        xp = array_namespace(updates)

        def norm(x: Array) -> Scalar:
            return wide_norm(x) if is_known_zero(min_norm) else xp.maximum(wide_norm(x), min_norm)

        def scaled(g: Array, p: Array) -> Array:
            update_norm, param_norm = norm(g), norm(p)
            undefined = xp.logical_or(update_norm == 0, param_norm == 0)
            trusted = xp.where(undefined, 1.0, trust_coefficient * param_norm)
            return numerics.times(trusted / xp.where(undefined, 1.0, update_norm + eps), g)

        return tree.map(scaled, updates, params)

    return base.without_state(update)


@base.recorded
def lamb(
    learning_rate: base.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-6,
    eps_root: float = 0.0,
    weight_decay: base.ScalarOrSchedule = 0.0,
    mask: masking.MaskOrFn = None,
) -> base.GradientTransformationExtraArgs:
    """LAMB: `r = scale_by_adam(g) + weight_decay * p`, `u = -learning_rate * r * |p| / |r|`.

    From You et al., 2020, "Large batch optimization for deep learning: training BERT in 76
    minutes". The norms are those of each array. The rate may be a schedule. The other arguments are
    those of `scale_by_adam` and `add_decayed_weights`.
    """
    return combining.chain(
        scale_by_adam(b1, b2, eps, eps_root),
        add_decayed_weights(weight_decay, mask),
        scale_by_trust_ratio(),
        scaling.scale_by_learning_rate(learning_rate),
    )


@base.recorded
def lars(
    learning_rate: base.ScalarOrSchedule,
    weight_decay: base.ScalarOrSchedule = 0.0,
    weight_decay_mask: masking.MaskOrFn = True,
    trust_coefficient: float = 0.001,
    eps: float = 0.0,
    trust_ratio_mask: masking.MaskOrFn = True,
    momentum: float = 0.9,
    nesterov: bool = False,
) -> base.GradientTransformationExtraArgs:
    """LARS: descent with momentum, in steps that are a set share of each array's norm.

    ```
    r = g + weight_decay * p
    u = m = momentum * m - learning_rate * r * trust_coefficient * norm(p) / (norm(r) + eps)
    ```

    From You et al., 2017, "Large batch training of convolutional networks".

    Args:
        learning_rate: A number or a schedule.
        weight_decay: A number or a schedule.
        weight_decay_mask: Which parameters decay, as for `masked`.
        trust_coefficient: That share, for each unit of the learning rate.
        eps: Added to the norm of `r`.
        trust_ratio_mask: Which parameters have their steps rescaled.
        momentum: The decay of `m`.
        nesterov: Whether to use Nesterov's momentum.
    """
    return combining.chain(
        add_decayed_weights(weight_decay, weight_decay_mask),
        masking.masked(scale_by_trust_ratio(0.0, trust_coefficient, eps), trust_ratio_mask),
        scaling.scale_by_learning_rate(learning_rate),
        trace(validation.non_negative("momentum", momentum, each=True), nesterov),
    )


@base.recorded
def fromage(
    learning_rate: base.ScalarOrSchedule, min_norm: float = 1e-6
) -> base.GradientTransformationExtraArgs:
    """Fromage: `p = (p - learning_rate * g * norm(p) / norm(g)) / sqrt(1 + learning_rate**2)`.

    The divisor keeps the norms from growing. From Bernstein et al., 2020, "On the distance between
    two neural networks and the stability of learning".

    Args:
        learning_rate: A number or a schedule.
        min_norm: A floor under both norms, which are those of each array.
    """

    def shrink(rate: Scalar) -> Scalar:
        return 1 / array_namespace(rate).sqrt(1 + rate * rate)

    def step(rate: Scalar) -> Scalar:
        return -rate * shrink(rate)

    if callable(learning_rate):
        rate_at = partial(control.call, partial(validation.scheduled_rate, learning_rate))
        descend = scaling.scale_by_count(lambda count: step(rate_at(count)))
        contract = add_share_of_weights(lambda count: shrink(rate_at(count)) - 1)
    else:
        rate = validation.non_negative("learning_rate", learning_rate)
        descend, contract = scaling.scale(step(rate)), add_share_of_weights(shrink(rate) - 1)
    return combining.chain(scale_by_trust_ratio(min_norm), descend, contract)
