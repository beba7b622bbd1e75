"""A replacement for `neunet.optim`, with its names, defaults and numbers.

Every class also takes the options of `optimcore.Optimizer`.
"""

from typing import Any

from optimcore.compat import neunet_rules as rules
from optimcore.optimizers.optimizer import Optimizer
from optimcore.optimizers.rule import Rule
from optimcore.transforms.class_rules.sgd import momentum_rule

__all__ = ["SGD", "Adadelta", "Adagrad", "Adam", "Adamax", "Momentum", "NAdam", "RMSprop"]

_STATE_KEYS = {"mu": "m", "ema": "m", "nu": "v", "count": "t"}


def _hyperparameter(name: str) -> Any:
    def assign(self: Optimizer, value: Any) -> None:
        changes = {group: {name: value} for group in range(len(self.param_groups))}
        self._hyperparameters.assign(changes, self.steps)

    return property(
        lambda self: self.param_groups[0][name],
        assign,
        doc="An assignment is checked, and holds from the next step.",
    )


class _NeunetOptimizer(Optimizer):
    def _describe(self, rule: Any) -> Rule:
        # Checkpoints go by this name, and must not pass for those of PyTorch's namesakes.
        ours = next(cls for cls in type(self).__mro__ if cls.__module__ == __name__)
        return Rule(rule, f"neunet.{ours.__name__}", state_keys=_STATE_KEYS)

    @property
    def params(self) -> list[Any]:
        """The parameters, each once."""
        parameters = self._stepper.parameters
        return list(parameters.objects or parameters.data())

    @property
    def t(self) -> int:
        """The number of steps, which is the same for all parameters."""
        return self.steps


class SGD(_NeunetOptimizer):
    """`p -= lr * g`."""

    def __init__(self, params: Any, lr: float = 0.01, **options: Any) -> None:
        super().__init__(params, rules.sgd_rule, {"lr": lr}, **options)


class Momentum(_NeunetOptimizer):
    """`m = momentum * m + (1 - momentum) * g`, and `p -= lr * m`."""

    momentum = _hyperparameter("momentum")

    def __init__(
        self, params: Any, lr: float = 0.01, momentum: float = 0.9, **options: Any
    ) -> None:
        super().__init__(params, momentum_rule, {"lr": lr, "momentum": momentum}, **options)

    def zero_grad(self, set_to_none: bool = False) -> None:
        """Leave zeros, so that a parameter that gets no new gradient coasts on its momentum."""
        super().zero_grad(set_to_none)


class Adam(_NeunetOptimizer):
    """PyTorch's Adam, with one count for all parameters."""

    betas = _hyperparameter("betas")
    eps = _hyperparameter("eps")

    def __init__(
        self,
        params: Any,
        lr: float = 0.01,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        **options: Any,
    ) -> None:
        super().__init__(params, rules.adam_rule, {"lr": lr, "betas": betas, "eps": eps}, **options)


class RMSprop(_NeunetOptimizer):
    """`v = alpha * v + (1 - alpha) * g**2`, and `p -= lr * g / (sqrt(v) + eps)`."""

    alpha = _hyperparameter("alpha")
    eps = _hyperparameter("eps")

    def __init__(
        self, params: Any, lr: float = 0.01, alpha: float = 0.99, eps: float = 1e-8, **options: Any
    ) -> None:
        super().__init__(
            params, rules.rmsprop_rule, {"lr": lr, "alpha": alpha, "eps": eps}, **options
        )


class Adagrad(_NeunetOptimizer):
    """`s += g**2`, and `p -= lr * g / (sqrt(s) + eps)`."""

    eps = _hyperparameter("eps")

    def __init__(self, params: Any, lr: float = 0.01, eps: float = 1e-8, **options: Any) -> None:
        super().__init__(params, rules.adagrad_rule, {"lr": lr, "eps": eps}, **options)


class Adadelta(_NeunetOptimizer):
    """PyTorch's Adadelta at a rate of 1: `lr` is ignored."""

    rho = _hyperparameter("rho")
    eps = _hyperparameter("eps")

    def __init__(
        self, params: Any, lr: float = 1.0, rho: float = 0.9, eps: float = 1e-6, **options: Any
    ) -> None:
        super().__init__(params, rules.adadelta_rule, {"lr": lr, "rho": rho, "eps": eps}, **options)


class Adamax(_NeunetOptimizer):
    """`u = max(b2 * u, abs(g))`, and `p -= lr * m / (1 - b1**t) / (u + eps)`."""

    betas = _hyperparameter("betas")
    eps = _hyperparameter("eps")

    def __init__(
        self,
        params: Any,
        lr: float = 0.002,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        **options: Any,
    ) -> None:
        super().__init__(
            params, rules.adamax_rule, {"lr": lr, "betas": betas, "eps": eps}, **options
        )


class NAdam(_NeunetOptimizer):
    """Adam with the numerator `(m + (1 - b1) * g) / (1 - b1**t)`. Its first step is twice `lr`."""

    betas = _hyperparameter("betas")
    eps = _hyperparameter("eps")

    def __init__(
        self,
        params: Any,
        lr: float = 0.002,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        **options: Any,
    ) -> None:
        super().__init__(
            params, rules.nadam_rule, {"lr": lr, "betas": betas, "eps": eps}, **options
        )
