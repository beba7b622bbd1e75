"""COCOB: each coordinate bets on the sign of its gradient, and needs no learning rate."""

from typing import NamedTuple

from optimcore import tree
from optimcore.arrays import validation
from optimcore.arrays.namespace import Array, array_namespace, at_least_float32
from optimcore.transforms import base, combining, masking, ranges, scaling
from optimcore.transforms.complex import require_real
from optimcore.transforms.numerics import copied, difference, init_real, init_zeros, times
from optimcore.transforms.weight_decay import add_decayed_weights
from optimcore.tree import Tree


class COCOBState(NamedTuple):
    """The start, the gradients' negated sum, their largest and total magnitude, the winnings."""

    init_particles: Tree
    cumulative_gradients: Tree
    scale: Tree
    subgradients: Tree
    reward: Tree


@base.recorded
def scale_by_cocob(alpha: float = 100.0, eps: float = 1e-8) -> base.GradientTransformation:
    """Step to where a coin-betting strategy puts each coordinate. The result is a step of descent.

    ```
    L = max(L, |g|)
    G = G + |g|
    R = max(R - g * (p - p0), 0)
    C = C - g
    u = p0 + C * (L + R) / (L * max(G + L, alpha * L)) - p
    ```

    From Orabona and Tommasi, 2017, "Training deep networks without learning rates through coin
    betting".

    Args:
        alpha: Holds the first bets down: the first step has the length `1 / alpha`.
        eps: The first `L`.
    """
    alpha = validation.non_negative("alpha", alpha)
    eps = validation.non_negative("eps", eps)

    def init(params: Tree) -> COCOBState:
        require_real(params, "COCOB")
        sums, magnitudes, reward = (init_zeros(params) for _ in range(3))
        return COCOBState(copied(params), sums, init_real(params, eps), magnitudes, reward)

    def update(updates: Tree, state: COCOBState, params: Tree = None) -> tuple[Tree, COCOBState]:
        base.require_params(params, "COCOB")
        xp = array_namespace(updates)
        grads = tree.map(at_least_float32, updates)
        moved = difference(params, state.init_particles)
        largest = tree.map(lambda x, g: xp.maximum(x, abs(g)), state.scale, grads)
        total = tree.map(lambda x, g: x + abs(g), state.subgradients, grads)
        reward = tree.map(lambda r, g, d: xp.maximum(r - g * d, 0.0), state.reward, grads, moved)
        outcomes = difference(state.cumulative_gradients, grads)

        def bet(outcome: Array, largest: Array, total: Array, reward: Array) -> Array:
            # Only ratios are formed, since a product of two gradients may leave the range.
            largest = xp.maximum(largest, ranges.smallest_normal(largest))
            stake = xp.maximum(total + largest, times(alpha, largest))
            return outcome / stake * (1 + reward / largest)

        updates = difference(tree.map(bet, outcomes, largest, total, reward), moved)
        new_state = COCOBState(state.init_particles, outcomes, largest, total, reward)
        return updates, tree.cast_like(new_state, state)

    return base.GradientTransformation(init, update)


@base.recorded
def cocob(
    learning_rate: base.ScalarOrSchedule = 1.0,
    alpha: float = 100.0,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    mask: masking.MaskOrFn = None,
) -> base.GradientTransformationExtraArgs:
    """COCOB: `u = scale_by_cocob(learning_rate * (g + weight_decay * p))`.

    From Orabona and Tommasi, 2017, "Training deep networks without learning rates through coin
    betting". Arguments not listed below are those of `scale_by_cocob`.

    Args:
        learning_rate: A number or a schedule. It weighs the gradients, not the step.
        weight_decay: The strength of an L2 penalty.
        mask: Which parameters decay, as for `masked`.
    """
    return combining.chain(
        add_decayed_weights(weight_decay, mask),
        scaling.scale_by_learning_rate(learning_rate, flip_sign=False),
        scale_by_cocob(alpha, eps),
    )
