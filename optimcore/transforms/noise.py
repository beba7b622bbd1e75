"""Gaussian noise on the gradients, which fades as training goes on."""

from typing import NamedTuple

from optimcore import tree
from optimcore.arrays import randomness, validation
from optimcore.arrays.namespace import Scalar, array_namespace
from optimcore.transforms import base, numerics
from optimcore.transforms.combining import chain
from optimcore.transforms.scaling import scale_by_learning_rate
from optimcore.tree import Tree
from optimcore.tree.averages import as_float


class AddNoiseState(NamedTuple):
    """The number of updates so far, and the key. Together they fix the next draw."""

    count: Scalar
    rng_key: Scalar


@base.recorded
def add_noise(
    eta: float, gamma: float, key: randomness.Key = None, *, seed: int | None = None
) -> base.GradientTransformation:
    """Add noise: `u = g + sqrt(eta / t**gamma) * z`, with `z` standard normal and `t` from 1.

    From Neelakantan et al., 2015, "Adding gradient noise improves learning for very deep networks".

    Args:
        eta: The variance at the first step.
        gamma: How fast the variance falls.
        key: An integer or a JAX key, which fixes the draws; 0 if none is given.
        seed: Another name for `key`.
    """
    eta = validation.non_negative("eta", eta)
    gamma = validation.non_negative("gamma", gamma)
    if seed is None:
        key = 0 if key is None else randomness.check_key("key", key)
    elif key is None:
        key = randomness.check_key("seed", seed)
    else:
        raise ValueError(f"give either key or seed, not both: key={key!r}, seed={seed!r}")

    def init(params: Tree) -> AddNoiseState:
        return AddNoiseState(0, key)

    def update(
        updates: Tree, state: AddNoiseState, params: Tree = None
    ) -> tuple[Tree, AddNoiseState]:
        count = state.count + 1
        deviation = array_namespace(updates).sqrt(eta * count**-gamma)
        updates = tree.map(as_float, updates)
        noise = randomness.draw_like(updates, state.rng_key, state.count)
        noisy = tree.map(lambda g, z: g + numerics.times(deviation, z), updates, noise)
        return noisy, AddNoiseState(count, state.rng_key)

    return base.GradientTransformation(init, update)


@base.recorded
def noisy_sgd(
    learning_rate: base.ScalarOrSchedule,
    eta: float = 0.01,
    gamma: float = 0.55,
    key: randomness.Key = None,
    *,
    seed: int | None = None,
) -> base.GradientTransformationExtraArgs:
    """Descend with noise: `u = -learning_rate * (g + sqrt(eta / t**gamma) * z)`.

    From Neelakantan et al., 2015, "Adding gradient noise improves learning for very deep networks".
    The rate may be a schedule. The other arguments are those of `add_noise`.
    """
    return chain(add_noise(eta, gamma, key, seed=seed), scale_by_learning_rate(learning_rate))
