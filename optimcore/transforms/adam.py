"""Adam, with Nesterov's momentum and with decoupled weight decay."""

from typing import Any, NamedTuple

from optimcore import tree
from optimcore.arrays import validation
from optimcore.arrays.namespace import Scalar
from optimcore.transforms import base, combining, masking, numerics, ranges, scaling
from optimcore.transforms.weight_decay import add_decayed_weights
from optimcore.tree import Tree


class ScaleByAdamState(NamedTuple):
    """The number of updates, and their first and second moments."""

    count: Scalar
    mu: Tree
    nu: Tree


class ScaleByNAdamState(NamedTuple):
    """Adam's state, and the product of the momenta so far."""

    count: Scalar
    mu: Tree
    nu: Tree
    mu_product: Scalar


@base.recorded
def scale_by_adam(
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
    momentum_decay: float | None = None,
) -> base.GradientTransformation:
    """Divide the gradients' moving average by the root of that of their squares.

    ```
    m = b1 * m + (1 - b1) * g
    v = b2 * v + (1 - b2) * |g|**2
    u = m / (1 - b1**t) / (sqrt(v / (1 - b2**t) + eps_root) + eps)
    ```

    From Kingma and Ba, 2015, "Adam: a method for stochastic optimization". Nesterov's form is from
    Dozat, 2016, "Incorporating Nesterov momentum into Adam".

    Args:
        b1: The decay of `m`.
        b2: The decay of `v`.
        eps: Added to the root.
        eps_root: Added under the root.
        mu_dtype: The dtype of `m`.
        nesterov: Whether to look ahead, with the numerator
            `b1 * m / (1 - b1**(t + 1)) + (1 - b1) * g / (1 - b1**t)`.
        momentum_decay: If given, that numerator warms its momentum up as PyTorch's does: `b1`
            becomes `b1 * (1 - 0.5 * 0.96**(momentum_decay * t))`, and its powers become products.
    """
    b1, b2, eps, eps_root = checked_arguments(b1, b2, eps, eps_root)
    if momentum_decay is not None:
        momentum_decay = validation.non_negative("momentum_decay", momentum_decay)
        validation.decay_rate("b1", b1)  # One number, as the product in the state is.
        if not nesterov:
            raise ValueError("momentum_decay shapes Nesterov's momentum; also pass nesterov=True")

    def init(params: Tree) -> ScaleByAdamState | ScaleByNAdamState:
        mu, nu = numerics.init_moment(params, mu_dtype), numerics.init_magnitude(params)
        state = ScaleByAdamState(0, mu, nu)
        return state if momentum_decay is None else ScaleByNAdamState(*state, mu_product=1.0)

    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
        count = state.count + 1
        updates = ranges.bounded(updates, state.nu)
        mu = numerics.moving_average(state.mu, updates, b1)
        nu = numerics.moving_mean_square(state.nu, updates, b2)
        if momentum_decay is None:
            mu_hat = corrected_momentum(mu, updates, b1, count, nesterov)
        else:
            now, following = (
                b1 * (1 - 0.5 * 0.96 ** (momentum_decay * t)) for t in (count, count + 1)
            )
            state = state._replace(mu_product=state.mu_product * now)
            mu_hat = _look_ahead(mu, updates, now, following, state.mu_product)
        nu_hat = numerics.bias_correction(nu, b2, count)
        updates = numerics.divide_by_root(mu_hat, nu_hat, eps, eps_root)
        mu, nu = tree.cast_like((mu, nu), (state.mu, state.nu))
        return updates, state._replace(count=count, mu=mu, nu=nu)

    return base.GradientTransformation(init, update)


def checked_arguments(b1: float, b2: float, eps: float, eps_root: float) -> tuple[Scalar, ...]:
    """Check the arguments that Adam shares with its relatives."""
    b1, b2 = validation.decay_rate("b1", b1, each=True), validation.decay_rate("b2", b2, each=True)
    eps = validation.non_negative("eps", eps)
    return b1, b2, eps, validation.non_negative("eps_root", eps_root)


def corrected_momentum(mu: Tree, grads: Tree, b1: Scalar, count: Scalar, nesterov: bool) -> Tree:
    """Return the numerator of Adam and its relatives, from the updated first moment."""
    if nesterov:
        return _look_ahead(mu, grads, b1, b1, b1**count)
    return numerics.bias_correction(mu, b1, count)


def _look_ahead(
    mu: Tree, grads: Tree, momentum: Scalar, next_momentum: Scalar, product: Scalar
) -> Tree:
    """Return Dozat's corrected numerator. `product` is that of the momenta up to this step's."""
    mu_weight = next_momentum / (1 - product * next_momentum)
    grad_weight = (1 - momentum) / (1 - product)
    return tree.map(
        lambda m, g: numerics.times(mu_weight, m) + numerics.times(grad_weight, g), mu, grads
    )


@base.recorded
def adam(
    learning_rate: base.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
) -> base.GradientTransformationExtraArgs:
    """Adam: `u = -learning_rate * scale_by_adam(g)`.

    From Kingma and Ba, 2015, "Adam: a method for stochastic optimization". The rate may be a
    schedule. The other arguments are those of `scale_by_adam`.
    """
    return combining.chain(
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
        scaling.scale_by_learning_rate(learning_rate),
    )


@base.recorded
def adamw(
    learning_rate: base.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: Any = None,
    weight_decay: base.ScalarOrSchedule = 1e-4,
    mask: masking.MaskOrFn = None,
    *,
    nesterov: bool = False,
) -> base.GradientTransformationExtraArgs:
    """AdamW: `u = -learning_rate * (scale_by_adam(g) + weight_decay * p)`.

    From Loshchilov and Hutter, 2019, "Decoupled weight decay regularization". The rate may be a
    schedule. The other arguments are those of `scale_by_adam` and `add_decayed_weights`. The class
    `AdamW` has PyTorch's default decay, 1e-2.
    """
    return combining.chain(
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
        add_decayed_weights(weight_decay, mask),
        scaling.scale_by_learning_rate(learning_rate),
    )
