"""Averaged stochastic gradient descent."""

from typing import NamedTuple

from optimcore import tree
from optimcore.arrays import validation
from optimcore.arrays.namespace import Array, Scalar, array_namespace
from optimcore.transforms import base
from optimcore.transforms.numerics import init_zeros, times
from optimcore.tree import Tree


class AveragedSgdState(NamedTuple):
    """The number of updates, the next rate, the next iterate's weight, and the iterates' mean."""

    count: Scalar
    eta: Scalar
    mu: Scalar
    ax: Tree


def averaged_sgd(lr: float, lambd: float, alpha: float, t0: float) -> base.GradientTransformation:
    """Descend at a falling rate, and keep the mean of the iterates. See the class `ASGD`."""
    lr = validation.non_negative("lr", lr)
    lambd = validation.non_negative("lambd", lambd)
    alpha = validation.non_negative("alpha", alpha)
    t0 = validation.non_negative("t0", t0)

    def init(params: Tree) -> AveragedSgdState:
        return AveragedSgdState(0, lr, 1.0, init_zeros(params))

    def update(
        updates: Tree, state: AveragedSgdState, params: Tree = None
    ) -> tuple[Tree, AveragedSgdState]:
        base.require_params(params, "averaged_sgd")
        xp = array_namespace(updates)
        count = state.count + 1
        eta = xp.where(count == 1, lr, state.eta)

        def averaged(mean: Array, p: Array, u: Array) -> Array:
            iterate = p + u
            return xp.where(state.mu == 1, iterate, mean + times(state.mu, iterate - mean))

        updates = tree.map(lambda g, p: times(-eta, g + times(lambd, p)), updates, params)
        return updates, AveragedSgdState(
            count,
            eta=lr / (1 + lambd * lr * count) ** alpha,
            mu=1 / xp.maximum(count - t0, 1.0),
            ax=tree.cast_like(tree.map(averaged, state.ax, params, updates), state.ax),
        )

    return base.GradientTransformation(init, update)
