"""Losses with their gradients, for the rules that evaluate them."""

import numpy as np

import optimcore as oc


def rosenbrock(x):
    xp = oc.array_namespace(x)
    gap, zero = x[1:] - x[:-1] ** 2, xp.zeros_like(x[:1])
    behind = -400 * x[:-1] * gap - 2 * (1 - x[:-1])
    value = xp.sum(100 * gap**2 + (1 - x[:-1]) ** 2)
    return value, xp.concat([behind, zero]) + xp.concat([zero, 200 * gap])


def rosenbrock_start(size):
    return np.resize([-1.2, 1.0], size)


def barrier(x):
    """Least at 0.01, and NaN below 0."""
    with np.errstate(all="ignore"):
        return np.sum(x - 0.01 * np.log(x)), 1 - 0.01 / x


def quartic(params):
    """A loss of a tree, which may be complex."""
    xp, value, grads = oc.array_namespace(params), 0.0, {}
    for weight, (name, x) in enumerate(sorted(params.items()), 1):
        square = xp.abs(x - 0.5) ** 2
        value = value + 0.1 * weight * xp.sum(square + square**2)
        grads[name] = 0.1 * weight * (2 + 4 * square) * (x - 0.5)
    return value, grads


class Recorded:
    """A loss that keeps the values that it gave."""

    def __init__(self, loss):
        self.loss, self.values = loss, []

    def __call__(self, params):
        value, grads = self.loss(params)
        self.values.append(float(value))
        return value, grads
