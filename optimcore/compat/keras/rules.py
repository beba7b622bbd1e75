"""Keras's rules, as arrangements of the usual transformations."""

from collections.abc import Callable
from typing import NamedTuple

from optimcore.arrays import validation
from optimcore.arrays.namespace import Scalar
from optimcore.transforms.adam import scale_by_adam
from optimcore.transforms.amsgrad import scale_by_amsgrad
from optimcore.transforms.base import GradientTransformation
from optimcore.transforms.clipping import clip_by_block_norm
from optimcore.transforms.combining import chain
from optimcore.transforms.momentum import trace
from optimcore.transforms.rmsprop import scale_by_rms, scale_by_stddev
from optimcore.transforms.scaling import identity, scale
from optimcore.tree import Tree


class CountedState(NamedTuple):
    """The count that all variables share, and the state of the links."""

    iterations: Scalar
    links: Tree


def decayed(learning_rate: Scalar, decay: Scalar, iterations: Scalar) -> Scalar:
    """Return the rate of the step that follows `iterations` others."""
    return learning_rate / (1 + decay * iterations)


def _counted(
    links: Callable[[Scalar, Scalar], list[GradientTransformation]],
    learning_rate: float,
    decay: float,
    clipnorm: float | None,
) -> GradientTransformation:
    """Clip each array, then run `links(rate, t)`, with the decayed rate and `t` from 1."""
    decay = validation.non_negative("decay", decay)
    learning_rate = validation.non_negative("learning_rate", learning_rate)
    clip = identity()
    if clipnorm is not None:
        clip = clip_by_block_norm(validation.positive("clipnorm", clipnorm))

    def rule_after(iterations: Scalar) -> GradientTransformation:
        return chain(clip, *links(decayed(learning_rate, decay, iterations), iterations + 1))

    first = rule_after(0)

    def update(grads: Tree, state: CountedState, params: Tree = None) -> tuple[Tree, CountedState]:
        updates, inner = rule_after(state.iterations).update(grads, state.links, params)
        return updates, CountedState(state.iterations + 1, inner)

    return GradientTransformation(lambda params: CountedState(0, first.init(params)), update)


def counting_rule(
    learning_rate: float = 0.001, decay: float = 0.0, clipnorm: float | None = None
) -> GradientTransformation:
    """What a subclass with an update of its own still needs: the checks and the count."""
    return _counted(lambda rate, t: [], learning_rate, decay, clipnorm)


def adam_rule(
    learning_rate: float = 0.001,
    decay: float = 0.0,
    beta_1: float = 0.9,
    beta_2: float = 0.999,
    epsilon: float = 1e-7,
    amsgrad: bool = False,
    clipnorm: float | None = None,
) -> GradientTransformation:
    """The rule of `Adam`."""
    b1, b2 = validation.decay_rate("beta_1", beta_1), validation.decay_rate("beta_2", beta_2)
    epsilon = validation.non_negative("epsilon", epsilon)

    def links(rate: Scalar, t: Scalar) -> list[GradientTransformation]:
        # Keras adds epsilon to the root of the uncorrected second moment.
        eps = epsilon / (1 - b2**t) ** 0.5
        if amsgrad:
            return [scale_by_amsgrad(b1, b2, eps, correct_after_max=True), scale(-rate)]
        return [scale_by_adam(b1, b2, eps), scale(-rate)]

    return _counted(links, learning_rate, decay, clipnorm)


def sgd_rule(
    learning_rate: float = 0.01,
    decay: float = 0.0,
    momentum: float = 0.0,
    nesterov: bool = False,
    clipnorm: float | None = None,
    _began_with_momentum: bool = False,
) -> GradientTransformation:
    """The rule of `SGD`, whose momentum sums steps and not gradients."""
    momentum = validation.fraction("momentum", momentum)
    coast = trace(momentum, nesterov) if _began_with_momentum or momentum != 0 else identity()
    return _counted(lambda rate, t: [scale(-rate), coast], learning_rate, decay, clipnorm)


def rmsprop_rule(
    learning_rate: float = 0.001,
    decay: float = 0.0,
    rho: float = 0.9,
    momentum: float = 0.0,
    epsilon: float = 1e-7,
    centered: bool = False,
    clipnorm: float | None = None,
    _began_with_momentum: bool = False,
) -> GradientTransformation:
    """The rule of `RMSprop`. Keras puts epsilon under the root only where there is momentum."""
    momentum = validation.fraction("momentum", momentum)
    has_momentum = bool(_began_with_momentum or momentum != 0)
    normalize = (scale_by_stddev if centered else scale_by_rms)(
        validation.fraction("rho", rho),
        validation.non_negative("epsilon", epsilon),
        eps_in_sqrt=has_momentum,
    )
    coast = trace(momentum) if has_momentum else identity()
    return _counted(
        lambda rate, t: [normalize, scale(rate), coast, scale(-1.0)], learning_rate, decay, clipnorm
    )
