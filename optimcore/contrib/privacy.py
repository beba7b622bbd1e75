"""Differentially private descent, from the gradients of single examples."""

from typing import NamedTuple

from optimcore import tree
from optimcore.arrays import randomness, validation
from optimcore.arrays.namespace import Scalar, at_least_float32
from optimcore.transforms import base, combining, numerics, scaling
from optimcore.transforms.momentum import optional_momentum
from optimcore.transforms.per_example import per_example_global_norm_clip
from optimcore.tree import Tree


@base.marked(
    functional_only="its gradients have one more axis than the parameters, for the examples"
)
class DifferentiallyPrivateAggregateState(NamedTuple):
    """The key, and the number of draws so far."""

    rng_key: Scalar
    count: Scalar


@base.recorded
@base.marked(has_secret_key=True)
def differentially_private_aggregate(
    l2_norm_clip: float,
    noise_multiplier: float,
    key: randomness.Key = None,
    *,
    seed: int | None = None,
) -> base.GradientTransformation:
    """Average the examples' gradients so that no one example shows in the result.

    ```
    u = (sum(g[i] * min(1, l2_norm_clip / norm(g[i]))) + l2_norm_clip * noise_multiplier * z) / n
    ```

    `z` is standard normal. Each gradient has the `n` examples along a new first axis, so this goes
    first in a chain, and `Optimizer` does not take it. The noise comes from Threefry,
    which is not cryptographic, and whoever knows the key or the state can subtract it.

    From Abadi et al., 2016, "Deep learning with differential privacy".

    Args:
        l2_norm_clip: The largest norm of one example's gradient.
        noise_multiplier: The noise's standard deviation, over `l2_norm_clip`.
        key: An integer or a JAX key. Without one, `init` draws 128 bits from `secrets`.
        seed: Another name for `key`.
    """
    l2_norm_clip = validation.non_negative("l2_norm_clip", l2_norm_clip)
    deviation = l2_norm_clip * validation.non_negative("noise_multiplier", noise_multiplier)
    if key is not None and seed is not None:
        raise ValueError("give either key or seed, not both")
    name, key = ("key", key) if seed is None else ("seed", seed)
    if key is not None:
        key = randomness.check_key(name, key, is_secret=True)

    def init(params: Tree) -> DifferentiallyPrivateAggregateState:
        return DifferentiallyPrivateAggregateState(
            randomness.secret_key() if key is None else key, 0
        )

    def update(
        updates: Tree, state: DifferentiallyPrivateAggregateState, params: Tree = None
    ) -> tuple[Tree, DifferentiallyPrivateAggregateState]:
        total, _ = per_example_global_norm_clip(tree.map(at_least_float32, updates), l2_norm_clip)
        noise = randomness.draw_like(total, state.rng_key, state.count)
        if any(g.shape[0] == 0 for g in tree.leaves(updates)):
            raise ValueError(
                "the gradients hold no examples, so they have no mean; skip this batch"
            )
        mean = tree.map(
            lambda s, z, g: (s + numerics.times(deviation, z)) / g.shape[0], total, noise, updates
        )
        return mean, state._replace(count=state.count + 1)

    return base.GradientTransformation(init, update)


@base.recorded
@base.marked(has_secret_key=True)
def dpsgd(
    learning_rate: base.ScalarOrSchedule,
    l2_norm_clip: float,
    noise_multiplier: float,
    key: randomness.Key = None,
    momentum: float | None = None,
    nesterov: bool = False,
    *,
    seed: int | None = None,
) -> base.GradientTransformationExtraArgs:
    """DP-SGD: `u = sgd(differentially_private_aggregate(g))`, with a gradient for each example.

    From Abadi et al., 2016, "Deep learning with differential privacy". The arguments are those of
    `sgd` and `differentially_private_aggregate`. Keep the state secret, and `key` if you give one.
    """
    return combining.chain(
        differentially_private_aggregate(l2_norm_clip, noise_multiplier, key, seed=seed),
        optional_momentum(momentum, nesterov),
        scaling.scale_by_learning_rate(learning_rate),
    )
