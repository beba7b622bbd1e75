"""The classes for stochastic gradient descent, with momentum and with averaging."""

from typing import Any

from optimcore.arrays import validation
from optimcore.arrays.namespace import array_namespace
from optimcore.optimizers.classes.base import PerParameterOptimizer
from optimcore.optimizers.classes.links import descend, orient
from optimcore.optimizers.keywords import ClassKeywords, OptionKeywords, Unpack
from optimcore.transforms.asgd import averaged_sgd
from optimcore.transforms.base import GradientTransformation, ScalarOrSchedule
from optimcore.transforms.combining import chain
from optimcore.transforms.momentum import ema, trace
from optimcore.transforms.scaling import identity, scale
from optimcore.transforms.weight_decay import add_decayed_weights

LARGEST_ASGD_POWER = 16
"""The most for `ASGD`'s `alpha`, which is usually below 1. Large powers overflow."""


class SGD(PerParameterOptimizer):
    """Stochastic gradient descent: `m = momentum * m + (1 - dampening) * g`, `p -= lr * m`.

    The first `m` is `g` itself. From Robbins and Monro, 1951, "A stochastic approximation method";
    the momentum is that of Sutskever et al., 2013.

    Args:
        momentum: The decay of `m`. With 0 there is no state.
        dampening: The share of `g` that is kept out of `m`. Unless it is 0, the state has a `step`.
        weight_decay: The share of `p` that is added to `g`.
        nesterov: Whether to step along `g + momentum * m`.
    """

    state_keys = {"trace": "momentum_buffer", "count": "step"}
    _lazy_unless = ("momentum", "weight_decay")

    def __init__(
        self,
        params: Any,
        lr: ScalarOrSchedule = 1e-3,
        momentum: ScalarOrSchedule = 0,
        dampening: ScalarOrSchedule = 0,
        weight_decay: ScalarOrSchedule = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        **options: Unpack[ClassKeywords],
    ) -> None:
        super().__init__(locals())

    @staticmethod
    def rule(
        lr: float,
        momentum: float,
        dampening: float,
        weight_decay: float,
        nesterov: bool,
        maximize: bool,
    ) -> GradientTransformation:
        momentum = validation.non_negative("momentum", momentum, each=True)
        dampening = validation.fraction("dampening", dampening)
        has_momentum = validation.has_axes(momentum) or momentum != 0
        if nesterov and (not has_momentum or dampening != 0):
            raise ValueError(
                "nesterov=True needs a momentum above 0 and a dampening of 0, "
                f"not momentum={momentum} and dampening={dampening}"
            )
        direction = identity()
        if has_momentum:
            share = dampening * array_namespace(momentum).sign(momentum) if dampening != 0 else None
            direction = trace(momentum, nesterov, dampening=share)
        return descend(direction, lr=lr, weight_decay=weight_decay, maximize=maximize)


class Momentum(PerParameterOptimizer):
    """Descent along an average: `m = momentum * m + (1 - momentum) * g`, `p -= lr * m`.

    This is the heavy ball of Polyak, 1964, scaled so that a steady gradient gives steps of
    `lr * g` whatever the momentum. PyTorch has no such class.

    Args:
        momentum: The decay of `m`.
    """

    state_keys = {"count": "step", "ema": "momentum_buffer"}

    def __init__(
        self,
        params: Any,
        lr: ScalarOrSchedule = 0.01,
        momentum: ScalarOrSchedule = 0.9,
        **options: Unpack[ClassKeywords],
    ) -> None:
        super().__init__(locals())

    @staticmethod
    def rule(lr: float, momentum: float) -> GradientTransformation:
        average = ema(validation.decay_rate("momentum", momentum, each=True), debias=False)
        return chain(average, scale(-validation.non_negative("lr", lr, each=True)))


class ASGD(PerParameterOptimizer):
    """Averaged stochastic gradient descent. The average is `opt.state[name]["ax"]`.

    ```
    p -= eta * (g + lambd * p)
    ax += mu * (p - ax)
    eta = lr / (1 + lambd * lr * t)**alpha
    mu = 1 / max(1, t - t0)
    ```

    From Polyak and Juditsky, 1992, "Acceleration of stochastic approximation by averaging".

    Args:
        lr: A number or a schedule. As in PyTorch, a change reaches `p` one step later.
        lambd: Decays `p`, and sets how soon the rate falls.
        alpha: The power with which the rate falls.
        t0: The step at which averaging starts. Until then `ax` is `p`.
        weight_decay: The share of `p` that is added to `g`.
    """

    state_keys = {"count": "step"}

    def __init__(
        self,
        params: Any,
        lr: ScalarOrSchedule = 1e-2,
        lambd: ScalarOrSchedule = 1e-4,
        alpha: ScalarOrSchedule = 0.75,
        t0: ScalarOrSchedule = 1e6,
        weight_decay: ScalarOrSchedule = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **options: Unpack[OptionKeywords],
    ) -> None:
        super().__init__(locals())

    @staticmethod
    def rule(
        lr: float, lambd: float, alpha: float, t0: float, weight_decay: float, maximize: bool
    ) -> GradientTransformation:
        expected = f"a number from 0 to {LARGEST_ASGD_POWER}"
        alpha = validation.non_negative("alpha", alpha)
        alpha = validation.real("alpha", alpha, expected, lambda x: x <= LARGEST_ASGD_POWER)
        decay = add_decayed_weights(
            validation.non_negative("weight_decay", weight_decay, each=True)
        )
        return chain(orient(maximize), decay, averaged_sgd(lr, lambd, alpha, t0))
