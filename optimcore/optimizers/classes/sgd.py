"""The classes for stochastic gradient descent, with momentum and with averaging."""

from typing import Any, ClassVar

from optimcore.optimizers.classes.base import PerParameterOptimizer
from optimcore.transforms.base import ScalarOrSchedule
from optimcore.transforms.class_rules.sgd import asgd_rule, momentum_rule, sgd_rule


class SGD(PerParameterOptimizer):
    """Stochastic gradient descent: `m = momentum * m + (1 - dampening) * g`, `p -= lr * m`.

    The first `m` is `g` itself. From Robbins and Monro, 1951, "A stochastic approximation method";
    the momentum is that of Sutskever et al., 2013.

    Args:
        params: The parameters, in any form that `Optimizer` takes.
        lr: The learning rate: a number or a schedule.
        momentum: The decay of `m`. With 0 there is no state.
        dampening: The share of `g` that is kept out of `m`. Unless it is 0, the state has a `step`.
        weight_decay: The share of `p` that is added to `g`.
        nesterov: Whether to step along `g + momentum * m`.
        maximize: Whether to go uphill.
        **options: Those of `Optimizer`, such as `clip_norm`.
    """

    _state_keys: ClassVar[dict[str, str]] = {"trace": "momentum_buffer", "count": "step"}

    def __init__(
        self,
        params: Any,
        lr: ScalarOrSchedule = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        hyperparams = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
        }
        super().__init__(params, sgd_rule, hyperparams, **options)


class Momentum(PerParameterOptimizer):
    """Descent along an average: `m = momentum * m + (1 - momentum) * g`, `p -= lr * m`.

    This is the heavy ball of Polyak, 1964, scaled so that a steady gradient gives steps of
    `lr * g` whatever the momentum. PyTorch has no such class.

    Args:
        params: The parameters, in any form that `Optimizer` takes.
        lr: The learning rate: a number or a schedule.
        momentum: The decay of `m`.
        **options: Those of `Optimizer`, such as `clip_norm`.
    """

    _state_keys: ClassVar[dict[str, str]] = {"count": "step", "ema": "momentum_buffer"}

    def __init__(
        self, params: Any, lr: ScalarOrSchedule = 0.01, momentum: float = 0.9, **options: Any
    ) -> None:
        hyperparams = {"lr": lr, "momentum": momentum}
        super().__init__(params, momentum_rule, hyperparams, **options)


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
        params: The parameters, in any form that `Optimizer` takes.
        lr: A number or a schedule. As in PyTorch, a change reaches `p` one step later.
        lambd: Decays `p`, and sets how soon the rate falls.
        alpha: The power with which the rate falls.
        t0: The step at which averaging starts. Until then `ax` is `p`.
        weight_decay: The share of `p` that is added to `g`.
        foreach: Ignored.
        maximize: Whether to go uphill.
        differentiable: Ignored, and must be false.
        capturable: Ignored.
        **options: Those of `Optimizer`, such as `clip_norm`.
    """

    _state_keys: ClassVar[dict[str, str]] = {"count": "step"}

    def __init__(
        self,
        params: Any,
        lr: ScalarOrSchedule = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **options: Any,
    ) -> None:
        hyperparams = {
            "lr": lr,
            "lambd": lambd,
            "alpha": alpha,
            "t0": t0,
            "weight_decay": weight_decay,
            "maximize": maximize,
        }
        options.update(foreach=foreach, differentiable=differentiable, capturable=capturable)
        super().__init__(params, asgd_rule, hyperparams, **options)
