"""The rules of `neunet.optim`. Each runs on the whole tree, so that one count serves all."""

from optimcore import tree
from optimcore.arrays import validation
from optimcore.transforms import numerics
from optimcore.transforms.adadelta import scale_by_adadelta
from optimcore.transforms.adagrad import scale_by_rss
from optimcore.transforms.adam import ScaleByAdamState, scale_by_adam
from optimcore.transforms.adamax import scale_by_adamax
from optimcore.transforms.base import GradientTransformation
from optimcore.transforms.combining import chain
from optimcore.transforms.rmsprop import scale_by_rms
from optimcore.transforms.scaling import scale, scale_by_learning_rate
from optimcore.tree import Tree


def sgd_rule(lr: float) -> GradientTransformation:
    """The rule of `SGD`."""
    return scale_by_learning_rate(validation.non_negative("lr", lr))


def adam_rule(lr: float, betas: tuple[float, float], eps: float) -> GradientTransformation:
    """The rule of `Adam`."""
    b1, b2 = validation.decay_rates("betas", betas)
    return chain(scale_by_adam(b1, b2, eps), sgd_rule(lr))


def rmsprop_rule(lr: float, alpha: float, eps: float) -> GradientTransformation:
    """The rule of `RMSprop`."""
    alpha = validation.fraction("alpha", alpha)
    return chain(scale_by_rms(alpha, eps, eps_in_sqrt=False), sgd_rule(lr))


def adagrad_rule(lr: float, eps: float) -> GradientTransformation:
    """The rule of `Adagrad`."""
    return chain(scale_by_rss(0.0, eps, eps_in_sqrt=False), sgd_rule(lr))


def adadelta_rule(lr: float, rho: float, eps: float) -> GradientTransformation:
    """The rule of `Adadelta`, which takes a rate and does not use it."""
    return chain(scale_by_adadelta(rho, eps), scale(-1.0))


def adamax_rule(lr: float, betas: tuple[float, float], eps: float) -> GradientTransformation:
    """The rule of `Adamax`, whose `eps` is outside the maximum and so stays out of the state."""
    b1, b2 = validation.decay_rates("betas", betas)
    init = scale_by_adamax(b1, b2, eps).init

    def update(grads: Tree, state: ScaleByAdamState, params: Tree = None) -> tuple[Tree, Tree]:
        count = state.count + 1
        mu = numerics.moving_average(state.mu, grads, b1)
        nu = tree.update_infinity_moment(grads, state.nu, b2, 0.0)
        updates = tree.map(lambda m, u: m / (u + eps), numerics.bias_correction(mu, b1, count), nu)
        return updates, ScaleByAdamState(count, mu, nu)

    return chain(GradientTransformation(init, update), sgd_rule(lr))


def nadam_rule(lr: float, betas: tuple[float, float], eps: float) -> GradientTransformation:
    """The rule of `NAdam`: Adam's moments, with the gradient added to the numerator once more."""
    b1, b2 = validation.decay_rates("betas", betas)
    adam = scale_by_adam(b1, b2, eps)

    def update(grads: Tree, state: ScaleByAdamState, params: Tree = None) -> tuple[Tree, Tree]:
        _, state = adam.update(grads, state)
        ahead = tree.map(lambda m, g: m + numerics.times(1 - b1, g), state.mu, grads)
        numerator = numerics.bias_correction(ahead, b1, state.count)
        square = numerics.bias_correction(state.nu, b2, state.count)
        return numerics.divide_by_root(numerator, square, eps, 0.0), state

    return chain(GradientTransformation(adam.init, update), sgd_rule(lr))
