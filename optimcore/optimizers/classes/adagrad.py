"""The classes for Adagrad, and its descendants that forget old gradients."""

from typing import Any

from optimcore.arrays import validation
from optimcore.optimizers.classes.base import PerParameterOptimizer
from optimcore.optimizers.classes.links import descend
from optimcore.optimizers.keywords import KeywordsButForeach, OptionKeywords, Unpack
from optimcore.transforms.adadelta import scale_by_adadelta
from optimcore.transforms.adagrad import scale_by_rss
from optimcore.transforms.base import GradientTransformation, ScalarOrSchedule
from optimcore.transforms.momentum import trace
from optimcore.transforms.rmsprop import scale_by_rms, scale_by_stddev
from optimcore.transforms.scaling import count_steps, identity, scale_by_count


class Adagrad(PerParameterOptimizer):
    """Adagrad: `s += g**2`, `p -= lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)`.

    From Duchi et al., 2011, "Adaptive subgradient methods for online learning and stochastic
    optimization".

    Args:
        lr_decay: How quickly the rate falls with a parameter's count of steps `t`.
        weight_decay: The share of `p` that is added to `g`.
        initial_accumulator_value: The first `s`.
        eps: Added to the denominator.
    """

    state_keys = {"count": "step", "sum_of_squares": "sum"}
    _lazy_unless = ("weight_decay",)

    def __init__(
        self,
        params: Any,
        lr: ScalarOrSchedule = 1e-2,
        lr_decay: ScalarOrSchedule = 0,
        weight_decay: ScalarOrSchedule = 0,
        initial_accumulator_value: float = 0,
        eps: ScalarOrSchedule = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        **options: Unpack[KeywordsButForeach],
    ) -> None:
        super().__init__(locals())

    @staticmethod
    def rule(
        lr: float,
        lr_decay: float,
        weight_decay: float,
        initial_accumulator_value: float,
        eps: float,
        maximize: bool,
    ) -> GradientTransformation:
        lr_decay = validation.non_negative("lr_decay", lr_decay)
        return descend(
            scale_by_rss(initial_accumulator_value, eps, eps_in_sqrt=False),
            scale_by_count(lambda count: 1 / (1 + count * lr_decay)),
            lr=lr,
            weight_decay=weight_decay,
            maximize=maximize,
        )


class RMSprop(PerParameterOptimizer):
    """RMSprop: `v = alpha * v + (1 - alpha) * g**2`, `p -= lr * g / (sqrt(v) + eps)`.

    From Tieleman and Hinton, 2012, "Neural networks for machine learning", lecture 6.5.

    Args:
        alpha: The decay of `v`.
        eps: Added to the denominator.
        weight_decay: The share of `p` that is added to `g`.
        momentum: The decay of a sum of the scaled gradients, which then takes their place.
        centered: Whether to take the square of the average gradient from `v` (Graves, 2013).
    """

    state_keys = {"count": "step", "nu": "square_avg", "mu": "grad_avg", "trace": "momentum_buffer"}

    def __init__(
        self,
        params: Any,
        lr: ScalarOrSchedule = 1e-2,
        alpha: ScalarOrSchedule = 0.99,
        eps: ScalarOrSchedule = 1e-8,
        weight_decay: ScalarOrSchedule = 0,
        momentum: ScalarOrSchedule = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Unpack[OptionKeywords],
    ) -> None:
        super().__init__(locals())

    @staticmethod
    def rule(
        lr: float,
        alpha: float,
        eps: float,
        weight_decay: float,
        momentum: float,
        centered: bool,
        maximize: bool,
    ) -> GradientTransformation:
        momentum = validation.non_negative("momentum", momentum, each=True)
        normalize = scale_by_stddev if centered else scale_by_rms
        return descend(
            count_steps(),
            normalize(validation.fraction("alpha", alpha, each=True), eps, eps_in_sqrt=False),
            trace(momentum) if validation.has_axes(momentum) or momentum != 0 else identity(),
            lr=lr,
            weight_decay=weight_decay,
            maximize=maximize,
        )


class Adadelta(PerParameterOptimizer):
    """Adadelta: `u = g * sqrt(e_x + eps) / sqrt(e_g + eps)`, `p -= lr * u`.

    `e_g` and `e_x` are moving averages of `g**2` and of the earlier `u**2`. From Zeiler, 2012,
    "ADADELTA: an adaptive learning rate method".

    Args:
        rho: The decay of both averages.
        eps: Added under both roots.
        weight_decay: The share of `p` that is added to `g`.
    """

    state_keys = {"count": "step", "e_g": "square_avg", "e_x": "acc_delta"}

    def __init__(
        self,
        params: Any,
        lr: ScalarOrSchedule = 1.0,
        rho: ScalarOrSchedule = 0.9,
        eps: ScalarOrSchedule = 1e-6,
        weight_decay: ScalarOrSchedule = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        **options: Unpack[KeywordsButForeach],
    ) -> None:
        super().__init__(locals())

    @staticmethod
    def rule(
        lr: float, rho: float, eps: float, weight_decay: float, maximize: bool
    ) -> GradientTransformation:
        direction = scale_by_adadelta(rho, eps)
        return descend(
            count_steps(), direction, lr=lr, weight_decay=weight_decay, maximize=maximize
        )
