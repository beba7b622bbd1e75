"""RMSprop, plain and centered."""

from typing import Any, NamedTuple

from optimcore import tree
from optimcore.arrays import validation
from optimcore.arrays.namespace import Scalar, array_namespace
from optimcore.transforms import base, combining, numerics, ranges, scaling
from optimcore.transforms.momentum import optional_momentum
from optimcore.tree import Tree


class ScaleByRmsState(NamedTuple):
    """The second moment of the updates."""

    nu: Tree


class ScaleByRmsWithCountState(NamedTuple):
    """The number of updates, and their second moment."""

    count: Scalar
    nu: Tree


class ScaleByRStdDevState(NamedTuple):
    """The first and second moments of the updates."""

    mu: Tree
    nu: Tree


class ScaleByRStdDevWithCountState(NamedTuple):
    """The number of updates, and their first and second moments."""

    count: Scalar
    mu: Tree
    nu: Tree


@base.recorded
def scale_by_rms(
    decay: float = 0.9,
    eps: float = 1e-8,
    initial_scale: float = 0.0,
    eps_in_sqrt: bool = True,
    bias_correction: bool = False,
) -> base.GradientTransformation:
    """Divide by the root of a moving average of squares.

    ```
    v = decay * v + (1 - decay) * |g|**2
    u = g / sqrt(v + eps)
    ```

    From Tieleman and Hinton, 2012, "Neural networks for machine learning", lecture 6.5.

    Args:
        decay: The decay of `v`.
        eps: Keeps the denominator above zero.
        initial_scale: The first `v`.
        eps_in_sqrt: If false, the denominator is `sqrt(v) + eps`, as in PyTorch.
        bias_correction: Whether to divide `v` by `1 - decay**t`.
    """
    decay, epsilons, initial_scale = _checked(
        decay, eps, initial_scale, eps_in_sqrt, bias_correction
    )

    def init(params: Tree) -> ScaleByRmsState | ScaleByRmsWithCountState:
        nu = numerics.init_magnitude(params, initial_scale)
        return ScaleByRmsWithCountState(0, nu) if bias_correction else ScaleByRmsState(nu)

    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
        updates = ranges.bounded(updates, state.nu)
        nu = numerics.moving_mean_square(state.nu, updates, decay)
        state = state._replace(nu=tree.cast_like(nu, state.nu))
        if bias_correction:
            state = state._replace(count=state.count + 1)
            nu = numerics.bias_correction(nu, decay, state.count)
        return numerics.divide_by_root(updates, nu, *epsilons), state

    return base.GradientTransformation(init, update)


@base.recorded
def scale_by_stddev(
    decay: float = 0.9,
    eps: float = 1e-8,
    initial_scale: float = 0.0,
    eps_in_sqrt: bool = True,
    bias_correction: bool = False,
) -> base.GradientTransformation:
    """Divide by a moving standard deviation.

    ```
    m = decay * m + (1 - decay) * g
    v = decay * v + (1 - decay) * |g|**2
    u = g / sqrt(v - |m|**2 + eps)
    ```

    From Graves, 2013, "Generating sequences with recurrent neural networks". The arguments are
    those of `scale_by_rms`; `decay` and `bias_correction` apply to `m` too.
    """
    decay, epsilons, initial_scale = _checked(
        decay, eps, initial_scale, eps_in_sqrt, bias_correction
    )

    def init(params: Tree) -> ScaleByRStdDevState | ScaleByRStdDevWithCountState:
        # In few bits their difference could reach 0, which the step divides by.
        mu, nu = numerics.init_zeros(params), numerics.init_real(params, initial_scale)
        if bias_correction:
            return ScaleByRStdDevWithCountState(0, mu, nu)
        return ScaleByRStdDevState(mu, nu)

    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
        xp = array_namespace(updates)
        updates = ranges.bounded(updates, state.nu)
        mu = numerics.moving_average(state.mu, updates, decay)
        nu = numerics.moving_mean_square(state.nu, updates, decay)
        state = state._replace(mu=tree.cast_like(mu, state.mu), nu=tree.cast_like(nu, state.nu))
        if bias_correction:
            state = state._replace(count=state.count + 1)
            mu, nu = numerics.bias_correction((mu, nu), decay, state.count)
        # A steady gradient has no variance, and rounding can take the difference below zero.
        variance = tree.map(lambda m, v: xp.maximum(v - numerics.abs_square(m), 0.0), mu, nu)
        return numerics.divide_by_root(updates, variance, *epsilons), state

    return base.GradientTransformation(init, update)


def _checked(
    decay: float, eps: float, initial_scale: float, eps_in_sqrt: bool, bias_correction: bool
) -> tuple[Scalar, tuple[Scalar, Scalar], Scalar]:
    """Return the decay, the epsilons outside and under the root, and the initial scale."""
    eps = validation.non_negative("eps", eps)
    return (
        (validation.decay_rate if bias_correction else validation.fraction)(
            "decay", decay, each=True
        ),
        (0.0, eps) if eps_in_sqrt else (eps, 0.0),
        validation.non_negative("initial_scale", initial_scale),
    )


@base.recorded
def rmsprop(
    learning_rate: base.ScalarOrSchedule,
    decay: float = 0.9,
    eps: float = 1e-8,
    initial_scale: float = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: float | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
) -> base.GradientTransformationExtraArgs:
    """RMSprop: `u = trace(-learning_rate * scale_by_rms(g))`.

    From Tieleman and Hinton, 2012, "Neural networks for machine learning", lecture 6.5. The rate
    may be a schedule. Arguments not listed below are those of `scale_by_rms`.

    Args:
        centered: Whether to use `scale_by_stddev`.
        momentum: The decay of the trace, if there is to be one. It comes after the rate; in the
            class `RMSprop` it comes before.
        nesterov: Whether to use Nesterov's momentum.
    """
    normalize = scale_by_stddev if centered else scale_by_rms
    return combining.chain(
        normalize(decay, eps, initial_scale, eps_in_sqrt, bias_correction),
        scaling.scale_by_learning_rate(learning_rate),
        optional_momentum(momentum, nesterov),
    )
