"""The classes for Adagrad, and its descendants that forget old gradients."""

from typing import Any, ClassVar

from optimcore.optimizers.classes.base import PerParameterOptimizer
from optimcore.transforms.base import ScalarOrSchedule
from optimcore.transforms.class_rules.adagrad import adadelta_rule, adagrad_rule, rmsprop_rule


class Adagrad(PerParameterOptimizer):
    """Adagrad: `s += g**2`, `p -= lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)`.

    From Duchi et al., 2011, "Adaptive subgradient methods for online learning and stochastic
    optimization".

    Args:
        params: The parameters, in any form that `Optimizer` takes.
        lr: The learning rate: a number or a schedule.
        lr_decay: How quickly the rate falls with a parameter's count of steps `t`.
        weight_decay: The share of `p` that is added to `g`.
        initial_accumulator_value: The first `s`.
        eps: Added to the denominator.
        foreach: Ignored.
        maximize: Whether to go uphill.
        **options: Those of `Optimizer`, such as `clip_norm`.
    """

    _state_keys: ClassVar[dict[str, str]] = {"count": "step", "sum_of_squares": "sum"}

    def __init__(
        self,
        params: Any,
        lr: ScalarOrSchedule = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        hyperparams = {
            "lr": lr,
            "lr_decay": lr_decay,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "eps": eps,
            "maximize": maximize,
        }
        super().__init__(params, adagrad_rule, hyperparams, foreach=foreach, **options)


class RMSprop(PerParameterOptimizer):
    """RMSprop: `v = alpha * v + (1 - alpha) * g**2`, `p -= lr * g / (sqrt(v) + eps)`.

    From Tieleman and Hinton, 2012, "Neural networks for machine learning", lecture 6.5.

    Args:
        params: The parameters, in any form that `Optimizer` takes.
        lr: The learning rate: a number or a schedule.
        alpha: The decay of `v`.
        eps: Added to the denominator.
        weight_decay: The share of `p` that is added to `g`.
        momentum: The decay of a sum of the scaled gradients, which then takes their place.
        centered: Whether to take the square of the average gradient from `v` (Graves, 2013).
        capturable: Ignored.
        foreach: Ignored.
        maximize: Whether to go uphill.
        differentiable: Ignored, and must be false.
        **options: Those of `Optimizer`, such as `clip_norm`.
    """

    _state_keys: ClassVar[dict[str, str]] = {
        "count": "step",
        "nu": "square_avg",
        "mu": "grad_avg",
        "trace": "momentum_buffer",
    }

    def __init__(
        self,
        params: Any,
        lr: ScalarOrSchedule = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Any,
    ) -> None:
        hyperparams = {
            "lr": lr,
            "alpha": alpha,
            "eps": eps,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "centered": centered,
            "maximize": maximize,
        }
        options.update(capturable=capturable, foreach=foreach, differentiable=differentiable)
        super().__init__(params, rmsprop_rule, hyperparams, **options)


class Adadelta(PerParameterOptimizer):
    """Adadelta: `u = g * sqrt(e_x + eps) / sqrt(e_g + eps)`, `p -= lr * u`.

    `e_g` and `e_x` are moving averages of `g**2` and of the earlier `u**2`. From Zeiler, 2012,
    "ADADELTA: an adaptive learning rate method".

    Args:
        params: The parameters, in any form that `Optimizer` takes.
        lr: The learning rate: a number or a schedule.
        rho: The decay of both averages.
        eps: Added under both roots.
        weight_decay: The share of `p` that is added to `g`.
        foreach: Ignored.
        maximize: Whether to go uphill.
        **options: Those of `Optimizer`, such as `clip_norm`.
    """

    _state_keys: ClassVar[dict[str, str]] = {
        "count": "step",
        "e_g": "square_avg",
        "e_x": "acc_delta",
    }

    def __init__(
        self,
        params: Any,
        lr: ScalarOrSchedule = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        hyperparams = {
            "lr": lr,
            "rho": rho,
            "eps": eps,
            "weight_decay": weight_decay,
            "maximize": maximize,
        }
        super().__init__(params, adadelta_rule, hyperparams, foreach=foreach, **options)
