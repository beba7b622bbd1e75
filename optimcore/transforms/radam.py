"""RAdam: Adam, held back while its second moment rests on few gradients."""

from optimcore import tree
from optimcore.arrays import control, validation
from optimcore.arrays.namespace import Scalar, array_namespace
from optimcore.transforms import base, combining, numerics, ranges, scaling
from optimcore.transforms.adam import ScaleByAdamState, checked_arguments, corrected_momentum
from optimcore.tree import Tree

_SERIES_LIMIT = 0.1


def _average_length(rho_inf: Scalar, rate: Scalar, count: Scalar) -> Scalar:
    """Return `rho`, for the decay `exp(-rate)`.

    Early on its two terms nearly cancel, which float32 under `jax.jit` cannot resolve. There it is
    `t + f(rate) - t * f(rate * t)`, with the series of `f(x) = coth(x / 2) - 2 / x`.
    """
    xp = array_namespace(rate, count)

    def series(x: Scalar) -> Scalar:
        x = xp.minimum(x, _SERIES_LIMIT)
        return x * (1 / 6 - x * x * (1 / 360 - x * x * (1 / 15120 - x * x / 604800)))

    early = count - (count * series(rate * count) - series(rate))
    late = rho_inf - 2 * count / xp.expm1(rate * count)
    return xp.where(rate * count < _SERIES_LIMIT, early, late)


@base.recorded
def scale_by_radam(
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    threshold: float = 5.0,
    *,
    nesterov: bool = False,
    eps_before_correction: bool = False,
) -> base.GradientTransformation:
    """Follow the momentum alone at first, and then a growing share of Adam's step.

    ```
    rho_inf = 2 / (1 - b2) - 1
    rho = rho_inf - 2 * t * b2**t / (1 - b2**t)
    r = sqrt((rho - 4) * (rho - 2) * rho_inf / ((rho_inf - 4) * (rho_inf - 2) * rho))
    u = r * scale_by_adam(g) if rho >= threshold else m / (1 - b1**t)
    ```

    From Liu et al., 2020, "On the variance of the adaptive learning rate and beyond".

    Args:
        b1: The decay of the first moment `m`.
        b2: The decay of the second moment.
        eps: Added to the root of the second moment.
        eps_root: Added under that root.
        threshold: The `rho` from which the second moment is used. Below 4, `r` has no value.
        nesterov: Whether to look ahead, as in `scale_by_adam`.
        eps_before_correction: Whether to add `eps` to the root of the raw second moment and correct
            the sum, as PyTorch does.
    """
    b1, b2, eps, eps_root = checked_arguments(b1, b2, eps, eps_root)
    validation.decay_rate("b2", b2)  # One number, since it chooses the formula.
    threshold = validation.real("threshold", threshold, "a number, 4 or more", lambda x: x >= 4)

    def init(params: Tree) -> ScaleByAdamState:
        return ScaleByAdamState(0, numerics.init_moment(params), numerics.init_magnitude(params))

    def update(
        updates: Tree, state: ScaleByAdamState, params: Tree = None
    ) -> tuple[Tree, ScaleByAdamState]:
        xp = array_namespace(updates)
        count = state.count + 1
        updates = ranges.bounded(updates, state.nu)
        mu = numerics.moving_average(state.mu, updates, b1)
        nu = numerics.moving_mean_square(state.nu, updates, b2)
        mu_hat = corrected_momentum(mu, updates, b1, count, nesterov)
        rho_inf = 2 / (1 - b2) - 1
        rho = _average_length(rho_inf, -xp.log(b2), count)

        def rectified() -> Tree:
            ratio = xp.divide((rho - 4) * (rho - 2) * rho_inf, (rho_inf - 4) * (rho_inf - 2) * rho)
            added = eps / xp.sqrt(1 - b2**count) if eps_before_correction else eps
            adaptive = numerics.divide_by_root(
                mu_hat, numerics.bias_correction(nu, b2, count), added, eps_root
            )
            r = xp.sqrt(ratio)
            return tree.map(lambda u: numerics.times(r, u), adaptive)

        updates = control.cond(rho >= threshold, rectified, lambda: mu_hat)
        return updates, ScaleByAdamState(count, *tree.cast_like((mu, nu), (state.mu, state.nu)))

    return base.GradientTransformation(init, update)


@base.recorded
def radam(
    learning_rate: base.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    threshold: float = 5.0,
    *,
    nesterov: bool = False,
) -> base.GradientTransformationExtraArgs:
    """RAdam: `u = -learning_rate * scale_by_radam(g)`. It needs no warm-up.

    From Liu et al., 2020, "On the variance of the adaptive learning rate and beyond". The rate may
    be a schedule. Arguments not listed below are those of `scale_by_radam`.

    Args:
        threshold: About how many steps follow the momentum alone; 4 or more.
    """
    return combining.chain(
        scale_by_radam(b1, b2, eps, eps_root, threshold, nesterov=nesterov),
        scaling.scale_by_learning_rate(learning_rate),
    )
