"""The optimizer classes, with PyTorch's arguments, numbers and state keys."""

from typing import Any, ClassVar

from optimcore.optimizers.base_class import PerParameterOptimizer
from optimcore.transforms import class_rules
from optimcore.transforms.base import ScalarOrSchedule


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
        super().__init__(params, class_rules.sgd_rule, hyperparams, **options)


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
        super().__init__(params, class_rules.momentum_rule, hyperparams, **options)


class Adam(PerParameterOptimizer):
    """Adam: `p -= lr * m / (1 - b1**t) / (sqrt(v / (1 - b2**t)) + eps)`.

    `m` and `v` are moving averages of `g` and `g**2`. From Kingma and Ba, 2015, "Adam: a method for
    stochastic optimization".

    Args:
        params: The parameters, in any form that `Optimizer` takes.
        lr: The learning rate: a number or a schedule.
        betas: The decays of `m` and `v`.
        eps: Added to the denominator.
        weight_decay: The share of `p` that is added to `g`.
        amsgrad: Whether to use the largest `v` so far (Reddi et al., 2018).
        maximize: Whether to go uphill.
        decoupled_weight_decay: Whether to decay as `AdamW` does, rather than through `g`.
        **options: Those of `Optimizer`, such as `clip_norm`.
    """

    _state_keys: ClassVar[dict[str, str]] = {
        "count": "step",
        "mu": "exp_avg",
        "nu": "exp_avg_sq",
        "nu_max": "max_exp_avg_sq",
    }

    def __init__(
        self,
        params: Any,
        lr: ScalarOrSchedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        **options: Any,
    ) -> None:
        hyperparams = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, class_rules.adam_rule, hyperparams, **options)


class AdamW(Adam):
    """Adam's step, and beside it `p -= lr * weight_decay * p`.

    From Loshchilov and Hutter, 2019, "Decoupled weight decay regularization".

    Args:
        params: The parameters, in any form that `Optimizer` takes.
        lr: The learning rate: a number or a schedule.
        betas: The decays of the first moment and of the second, `v`.
        eps: Added to the denominator.
        weight_decay: The share of `p` that a step removes, for each unit of `lr`.
        amsgrad: Whether to use the largest `v` so far (Reddi et al., 2018).
        maximize: Whether to go uphill.
        **options: Those of `Optimizer`, such as `clip_norm`.
    """

    def __init__(
        self,
        params: Any,
        lr: ScalarOrSchedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            decoupled_weight_decay=True,
            **options,
        )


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
        super().__init__(params, class_rules.nadam_rule, hyperparams, **options)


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
        super().__init__(params, class_rules.adamax_rule, hyperparams, foreach=foreach, **options)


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
        super().__init__(params, class_rules.rmsprop_rule, hyperparams, **options)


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
        super().__init__(params, class_rules.adagrad_rule, hyperparams, foreach=foreach, **options)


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
        super().__init__(params, class_rules.adadelta_rule, hyperparams, foreach=foreach, **options)
