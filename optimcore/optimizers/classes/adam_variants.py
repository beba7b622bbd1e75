"""The classes for Adam's close relatives."""

from typing import Any, ClassVar

from optimcore.optimizers.classes.base import PerParameterOptimizer
from optimcore.transforms.base import ScalarOrSchedule
from optimcore.transforms.class_rules.adam_variants import adamax_rule, nadam_rule, radam_rule


class NAdam(PerParameterOptimizer):
    """Adam with Nesterov's momentum, which warms up.

    ```
    b(t) = b1 * (1 - 0.5 * 0.96**(momentum_decay * t))
    B(t) = b(1) * ... * b(t)
    m_hat = b(t + 1) * m / (1 - B(t + 1)) + (1 - b(t)) * g / (1 - B(t))
    p -= lr * m_hat / (sqrt(v / (1 - b2**t)) + eps)
    ```

    From Dozat, 2016, "Incorporating Nesterov momentum into Adam".

    Args:
        params: The parameters, in any form that `Optimizer` takes.
        lr: The learning rate: a number or a schedule.
        betas: The decays of `m` and `v`.
        eps: Added to the denominator.
        weight_decay: The share of `p` that is added to `g`.
        momentum_decay: How quickly the momentum rises to `b1`.
        decoupled_weight_decay: Whether to decay as `AdamW` does, rather than through `g`.
        maximize: Whether to go uphill.
        **options: Those of `Optimizer`, such as `clip_norm`.
    """

    _state_keys: ClassVar[dict[str, str]] = {
        "count": "step",
        "mu": "exp_avg",
        "nu": "exp_avg_sq",
        "mu_product": "mu_product",
    }

    def __init__(
        self,
        params: Any,
        lr: ScalarOrSchedule = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        hyperparams = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "momentum_decay": momentum_decay,
            "decoupled_weight_decay": decoupled_weight_decay,
            "maximize": maximize,
        }
        super().__init__(params, nadam_rule, hyperparams, **options)


class Adamax(PerParameterOptimizer):
    """Adamax: `v = max(b2 * v, |g| + eps)`, `p -= lr * m / (1 - b1**t) / v`.

    `m` is Adam's. From Kingma and Ba, 2015, "Adam: a method for stochastic optimization".

    Args:
        params: The parameters, in any form that `Optimizer` takes.
        lr: The learning rate: a number or a schedule.
        betas: The decays of `m` and `v`.
        eps: Keeps `v` above zero.
        weight_decay: The share of `p` that is added to `g`.
        foreach: Ignored.
        maximize: Whether to go uphill.
        **options: Those of `Optimizer`, such as `clip_norm`.
    """

    _state_keys: ClassVar[dict[str, str]] = {"count": "step", "mu": "exp_avg", "nu": "exp_inf"}

    def __init__(
        self,
        params: Any,
        lr: ScalarOrSchedule = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        hyperparams = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "maximize": maximize,
        }
        super().__init__(params, adamax_rule, hyperparams, foreach=foreach, **options)


class RAdam(PerParameterOptimizer):
    """Rectified Adam, which needs no warm-up.

    ```
    m_hat = m / (1 - b1**t)
    p -= lr * r * m_hat * sqrt(1 - b2**t) / (sqrt(v) + eps) if rho > 5 else lr * m_hat
    ```

    `m` and `v` are Adam's, and `rho` and `r` are those of `scale_by_radam`. From Liu et al., 2020,
    "On the variance of the adaptive learning rate and beyond".

    Args:
        params: The parameters, in any form that `Optimizer` takes.
        lr: The learning rate: a number or a schedule.
        betas: The decays of `m` and `v`.
        eps: Added to the denominator.
        weight_decay: The share of `p` that is added to `g`.
        decoupled_weight_decay: Whether to decay as `AdamW` does, rather than through `g`.
        maximize: Whether to go uphill.
        **options: Those of `Optimizer`, such as `clip_norm`.
    """

    _state_keys: ClassVar[dict[str, str]] = {"count": "step", "mu": "exp_avg", "nu": "exp_avg_sq"}

    def __init__(
        self,
        params: Any,
        lr: ScalarOrSchedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        hyperparams = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "decoupled_weight_decay": decoupled_weight_decay,
            "maximize": maximize,
        }
        super().__init__(params, radam_rule, hyperparams, **options)
