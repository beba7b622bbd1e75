"""Adamax: Adam with the infinity norm."""

from optimcore import tree
from optimcore.arrays import validation
from optimcore.arrays.namespace import Array, array_namespace, at_least_float32
from optimcore.transforms import base, combining, masking, numerics, ranges, scaling
from optimcore.transforms.adam import ScaleByAdamState
from optimcore.transforms.weight_decay import add_decayed_weights
from optimcore.tree import Tree
from optimcore.tree.core import map_present


@base.recorded
def scale_by_adamax(
    b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8
) -> base.GradientTransformation:
    """Divide the gradients' moving average by a decaying maximum of their magnitudes.

    ```
    m = b1 * m + (1 - b1) * g
    v = max(b2 * v, |g| + eps)
    u = m / (1 - b1**t) / v
    ```

    From Kingma and Ba, 2015, "Adam: a method for stochastic optimization".

    Args:
        b1: The decay of `m`.
        b2: The decay of `v`.
        eps: Keeps `v` above zero.
    """
    b1 = validation.decay_rate("b1", b1, each=True)
    b2 = validation.decay_rate("b2", b2, each=True)
    eps = validation.non_negative("eps", eps)

    def init(params: Tree) -> ScaleByAdamState:
        return ScaleByAdamState(0, numerics.init_moment(params), numerics.init_magnitude(params))

    def update(
        updates: Tree, state: ScaleByAdamState, params: Tree = None
    ) -> tuple[Tree, ScaleByAdamState]:
        xp = array_namespace(updates)

        def decaying_maximum(v: Array, g: Array) -> Array:
            return xp.maximum(
                numerics.times(b2, v), xp.abs(at_least_float32(g)) + ranges.nonzero(eps, v)
            )

        count = state.count + 1
        mu = numerics.moving_average(state.mu, updates, b1)
        nu = map_present(lambda g, v: decaying_maximum(v, g), updates, state.nu)
        updates = tree.map(lambda m, v: m / v, numerics.bias_correction(mu, b1, count), nu)
        return updates, ScaleByAdamState(count, *tree.cast_like((mu, nu), (state.mu, state.nu)))

    return base.GradientTransformation(init, update)


@base.recorded
def adamax(
    learning_rate: base.ScalarOrSchedule, b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8
) -> base.GradientTransformationExtraArgs:
    """Adamax: `u = -learning_rate * scale_by_adamax(g)`.

    From Kingma and Ba, 2015, "Adam: a method for stochastic optimization". The rate may be a
    schedule. The other arguments are those of `scale_by_adamax`.
    """
    return combining.chain(
        scale_by_adamax(b1, b2, eps), scaling.scale_by_learning_rate(learning_rate)
    )


@base.recorded
def adamaxw(
    learning_rate: base.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: base.ScalarOrSchedule = 1e-4,
    mask: masking.MaskOrFn = None,
) -> base.GradientTransformationExtraArgs:
    """Adamax with decay: `u = -learning_rate * (scale_by_adamax(g) + weight_decay * p)`.

    The decay is that of Loshchilov and Hutter, 2019, "Decoupled weight decay regularization". The
    rate may be a schedule. The other arguments are those of `scale_by_adamax` and
    `add_decayed_weights`.
    """
    return combining.chain(
        scale_by_adamax(b1, b2, eps),
        add_decayed_weights(weight_decay, mask),
        scaling.scale_by_learning_rate(learning_rate),
    )
