"""The classes for Adam's close relatives."""

import math
from typing import Any

from optimcore.arrays import validation
from optimcore.optimizers.classes.base import PerParameterOptimizer
from optimcore.optimizers.classes.links import descend
from optimcore.optimizers.keywords import ClassKeywords, KeywordsButForeach, Unpack
from optimcore.transforms.adam import scale_by_adam
from optimcore.transforms.adamax import scale_by_adamax
from optimcore.transforms.base import GradientTransformation, ScalarOrSchedule
from optimcore.transforms.radam import scale_by_radam


class NAdam(PerParameterOptimizer):
    """Adam with Nesterov's momentum, which warms up.

    ```
    b(t) = b1 * (1 - 0.5 * 0.96**(momentum_decay * t))
    B(t) = b(1) * ... * b(t)
    m_hat = b(t + 1) * m / (1 - B(t + 1)) + (1 - b(t)) * g / (1 - B(t))
    p -= lr * m_hat / (sqrt(v / (1 - b2**t)) + eps)
    ```

    From Dozat, 2016, "Incorporating Nesterov momentum into Adam". `momentum_decay` is how quickly
    the momentum rises to `b1`, and the other arguments are `Adam`'s.
    """

    state_keys = {"count": "step", "mu": "exp_avg", "nu": "exp_avg_sq", "mu_product": "mu_product"}

    def __init__(
        self,
        params: Any,
        lr: ScalarOrSchedule = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: ScalarOrSchedule = 1e-8,
        weight_decay: ScalarOrSchedule = 0,
        momentum_decay: ScalarOrSchedule = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
        **options: Unpack[ClassKeywords],
    ) -> None:
        super().__init__(locals())

    @staticmethod
    def rule(
        lr: float,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
        momentum_decay: float,
        decoupled_weight_decay: bool,
        maximize: bool,
    ) -> GradientTransformation:
        b1, b2 = validation.decay_rates("betas", betas, each=True)
        momentum_decay = validation.non_negative("momentum_decay", momentum_decay)
        return descend(
            scale_by_adam(b1, b2, eps, nesterov=True, momentum_decay=momentum_decay),
            lr=lr,
            weight_decay=weight_decay,
            maximize=maximize,
            decoupled=decoupled_weight_decay,
        )


class Adamax(PerParameterOptimizer):
    """Adamax: `v = max(b2 * v, |g| + eps)`, `p -= lr * m / (1 - b1**t) / v`.

    `m` and the arguments are `Adam`'s, but `eps` keeps `v` above zero. From Kingma and Ba, 2015,
    "Adam: a method for stochastic optimization".
    """

    state_keys = {"count": "step", "mu": "exp_avg", "nu": "exp_inf"}

    def __init__(
        self,
        params: Any,
        lr: ScalarOrSchedule = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: ScalarOrSchedule = 1e-8,
        weight_decay: ScalarOrSchedule = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        **options: Unpack[KeywordsButForeach],
    ) -> None:
        super().__init__(locals())

    @staticmethod
    def rule(
        lr: float, betas: tuple[float, float], eps: float, weight_decay: float, maximize: bool
    ) -> GradientTransformation:
        b1, b2 = validation.decay_rates("betas", betas, each=True)
        direction = scale_by_adamax(b1, b2, eps)
        return descend(direction, lr=lr, weight_decay=weight_decay, maximize=maximize)


class RAdam(PerParameterOptimizer):
    """Rectified Adam, which needs no warm-up.

    ```
    m_hat = m / (1 - b1**t)
    p -= lr * r * m_hat * sqrt(1 - b2**t) / (sqrt(v) + eps) if rho > 5 else lr * m_hat
    ```

    `m` and `v` are Adam's, and `rho` and `r` are those of `scale_by_radam`. From Liu et al., 2020,
    "On the variance of the adaptive learning rate and beyond". The arguments are `Adam`'s.
    """

    state_keys = {"count": "step", "mu": "exp_avg", "nu": "exp_avg_sq"}

    def __init__(
        self,
        params: Any,
        lr: ScalarOrSchedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: ScalarOrSchedule = 1e-8,
        weight_decay: ScalarOrSchedule = 0,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
        **options: Unpack[ClassKeywords],
    ) -> None:
        super().__init__(locals())

    @staticmethod
    def rule(
        lr: float,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
        decoupled_weight_decay: bool,
        maximize: bool,
    ) -> GradientTransformation:
        b1, b2 = validation.decay_rates("betas", betas, each=True)
        above_five = math.nextafter(5.0, math.inf)
        return descend(
            scale_by_radam(b1, b2, eps, threshold=above_five, eps_before_correction=True),
            lr=lr,
            weight_decay=weight_decay,
            maximize=maximize,
            decoupled=decoupled_weight_decay,
        )
