"""Optimistic steps, which converge in min-max games where plain descent circles."""

from typing import Any, NamedTuple

from optimcore import tree
from optimcore.arrays import validation
from optimcore.arrays.namespace import Scalar, array_namespace
from optimcore.transforms import base
from optimcore.transforms.adam import scale_by_adam
from optimcore.transforms.combining import chain
from optimcore.transforms.numerics import copied, init_zeros, times
from optimcore.transforms.scaling import scale_by_learning_rate
from optimcore.tree import Tree


class ScaleByOptimisticGradientState(NamedTuple):
    """Whether no update has been seen yet, and the last one."""

    is_initial_step: Scalar
    previous_gradient: Tree


@base.recorded
def scale_by_optimistic_gradient(
    alpha: float = 1.0, beta: float = 1.0
) -> base.GradientTransformation:
    """Expect the gradient to go on changing: `u = alpha * g + beta * (g - g_previous)`.

    The first step is `alpha * g`.

    From Mokhtari et al., 2020, "A unified analysis of extra-gradient and optimistic gradient
    methods for saddle point problems".

    Args:
        alpha: The weight of the gradient.
        beta: The weight of its change.
    """
    alpha = validation.non_negative("alpha", alpha)
    beta = validation.non_negative("beta", beta)

    def init(params: Tree) -> ScaleByOptimisticGradientState:
        return ScaleByOptimisticGradientState(True, init_zeros(params))

    def update(
        updates: Tree, state: ScaleByOptimisticGradientState, params: Tree = None
    ) -> tuple[Tree, ScaleByOptimisticGradientState]:
        is_first, previous = state
        optimism = array_namespace(is_first).where(is_first, 0.0, beta)
        step = tree.map(
            lambda g, last: times(alpha, g) + times(optimism, g - last), updates, previous
        )
        latest = tree.cast_like(copied(updates), previous)
        return step, ScaleByOptimisticGradientState(False, latest)

    return base.GradientTransformation(init, update)


@base.recorded
def optimistic_gradient_descent(
    learning_rate: base.ScalarOrSchedule, alpha: float = 1.0, beta: float = 1.0
) -> base.GradientTransformationExtraArgs:
    """Optimistic descent: `u = -learning_rate * (alpha * g + beta * (g - g_previous))`.

    From Mokhtari et al., 2020, "A unified analysis of extra-gradient and optimistic gradient
    methods for saddle point problems". The rate may be a schedule. The other arguments are those of
    `scale_by_optimistic_gradient`.
    """
    return chain(scale_by_optimistic_gradient(alpha, beta), scale_by_learning_rate(learning_rate))


@base.recorded
def optimistic_adam_v2(
    learning_rate: base.ScalarOrSchedule,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: Any = None,
    nesterov: bool = True,
) -> base.GradientTransformationExtraArgs:
    """Optimistic Adam: `u = -learning_rate * (alpha * a + beta * (a - a_previous))`.

    `a` is `scale_by_adam(g)`. From Daskalakis et al., 2018, "Training GANs with optimism". The rate
    may be a schedule. The other arguments are those of `scale_by_optimistic_gradient` and
    `scale_by_adam`.
    """
    return chain(
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
        scale_by_optimistic_gradient(alpha, beta),
        scale_by_learning_rate(learning_rate),
    )


@base.recorded
def optimistic_adam(
    learning_rate: float,
    optimism: float | None = None,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = True,
) -> base.GradientTransformationExtraArgs:
    """Optimistic Adam: `u = -learning_rate * a - optimism * (a - a_previous)`.

    This is the older form of `optimistic_adam_v2`, which also takes a schedule. `a` is
    `scale_by_adam(g)`. From Daskalakis et al., 2018, "Training GANs with optimism". Arguments not
    listed below are those of `scale_by_adam`.

    Args:
        learning_rate: A number.
        optimism: The weight of the change in `a`. By default it is the learning rate.
    """
    if callable(learning_rate):
        raise ValueError(
            "learning_rate must be a number here; for a schedule, use optimistic_adam_v2"
        )
    alpha = validation.non_negative("learning_rate", learning_rate)
    beta = alpha if optimism is None else validation.non_negative("optimism", optimism)
    return optimistic_adam_v2(
        1.0,
        alpha=alpha,
        beta=beta,
        b1=b1,
        b2=b2,
        eps=eps,
        eps_root=eps_root,
        mu_dtype=mu_dtype,
        nesterov=nesterov,
    )
