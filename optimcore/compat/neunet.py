"""A replacement for `neunet.optim`, with its names, defaults and numbers.

Every class also takes the options of `optimcore.Optimizer`.
"""

from typing import Any

from optimcore import tree
from optimcore.arrays import validation
from optimcore.optimizers.classes import sgd
from optimcore.optimizers.classes.base import FixedRuleOptimizer
from optimcore.optimizers.optimizer import Optimizer
from optimcore.optimizers.param_groups import assign_to_all
from optimcore.transforms import numerics
from optimcore.transforms.adadelta import scale_by_adadelta
from optimcore.transforms.adagrad import scale_by_rss
from optimcore.transforms.adam import ScaleByAdamState, scale_by_adam
from optimcore.transforms.adamax import scale_by_adamax
from optimcore.transforms.base import GradientTransformation
from optimcore.transforms.combining import chain
from optimcore.transforms.rmsprop import scale_by_rms
from optimcore.transforms.scaling import scale, scale_by_learning_rate
from optimcore.tree import Tree

__all__ = ["SGD", "Adadelta", "Adagrad", "Adam", "Adamax", "Momentum", "NAdam", "RMSprop"]


def _hyperparameter(name: str) -> Any:
    def assign(self: Optimizer, value: Any) -> None:
        with self._lock:
            assign_to_all(self._stepper, name, value)

    return property(
        lambda self: self.param_groups[0][name],
        assign,
        doc="An assignment is checked, and holds from the next step.",
    )


class _NeunetOptimizer(FixedRuleOptimizer):
    """The rule gets the whole tree, so that all parameters share one count."""

    state_keys = {"mu": "m", "ema": "m", "nu": "v", "count": "t"}
    # Checkpoints go by the name, and must not pass for those of PyTorch's namesakes.
    _name_prefix = "neunet."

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
        super().__init__(locals())

    @staticmethod
    def rule(lr: float) -> GradientTransformation:
        return scale_by_learning_rate(validation.non_negative("lr", lr))


class Momentum(_NeunetOptimizer):
    """`m = momentum * m + (1 - momentum) * g`, and `p -= lr * m`."""

    momentum = _hyperparameter("momentum")

    def __init__(
        self, params: Any, lr: float = 0.01, momentum: float = 0.9, **options: Any
    ) -> None:
        super().__init__(locals())

    rule = staticmethod(sgd.Momentum.rule)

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
        super().__init__(locals())

    @staticmethod
    def rule(lr: float, betas: tuple[float, float], eps: float) -> GradientTransformation:
        b1, b2 = validation.decay_rates("betas", betas)
        return chain(scale_by_adam(b1, b2, eps), SGD.rule(lr))


class RMSprop(_NeunetOptimizer):
    """`v = alpha * v + (1 - alpha) * g**2`, and `p -= lr * g / (sqrt(v) + eps)`."""

    alpha = _hyperparameter("alpha")
    eps = _hyperparameter("eps")

    def __init__(
        self, params: Any, lr: float = 0.01, alpha: float = 0.99, eps: float = 1e-8, **options: Any
    ) -> None:
        super().__init__(locals())

    @staticmethod
    def rule(lr: float, alpha: float, eps: float) -> GradientTransformation:
        alpha = validation.fraction("alpha", alpha)
        return chain(scale_by_rms(alpha, eps, eps_in_sqrt=False), SGD.rule(lr))


class Adagrad(_NeunetOptimizer):
    """`s += g**2`, and `p -= lr * g / (sqrt(s) + eps)`."""

    eps = _hyperparameter("eps")

    def __init__(self, params: Any, lr: float = 0.01, eps: float = 1e-8, **options: Any) -> None:
        super().__init__(locals())

    @staticmethod
    def rule(lr: float, eps: float) -> GradientTransformation:
        return chain(scale_by_rss(0.0, eps, eps_in_sqrt=False), SGD.rule(lr))


class Adadelta(_NeunetOptimizer):
    """PyTorch's Adadelta at a rate of 1: `lr` is ignored."""

    rho = _hyperparameter("rho")
    eps = _hyperparameter("eps")

    def __init__(
        self, params: Any, lr: float = 1.0, rho: float = 0.9, eps: float = 1e-6, **options: Any
    ) -> None:
        super().__init__(locals())

    @staticmethod
    def rule(lr: float, rho: float, eps: float) -> GradientTransformation:
        return chain(scale_by_adadelta(rho, eps), scale(-1.0))


class _AdamVariant(_NeunetOptimizer):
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
        super().__init__(locals())


class Adamax(_AdamVariant):
    """`u = max(b2 * u, abs(g))`, and `p -= lr * m / (1 - b1**t) / (u + eps)`."""

    @staticmethod
    def rule(lr: float, betas: tuple[float, float], eps: float) -> GradientTransformation:
        # Unlike PyTorch's, this `eps` is outside the maximum, and so stays out of the state.
        b1, b2 = validation.decay_rates("betas", betas)
        init = scale_by_adamax(b1, b2, eps).init

        def update(grads: Tree, state: ScaleByAdamState, params: Tree = None) -> tuple[Tree, Tree]:
            count = state.count + 1
            mu = numerics.moving_average(state.mu, grads, b1)
            nu = tree.update_infinity_moment(grads, state.nu, b2, 0.0)
            updates = tree.map(
                lambda m, u: m / (u + eps), numerics.bias_correction(mu, b1, count), nu
            )
            return updates, ScaleByAdamState(count, mu, nu)

        return chain(GradientTransformation(init, update), SGD.rule(lr))


class NAdam(_AdamVariant):
    """Adam with the numerator `(m + (1 - b1) * g) / (1 - b1**t)`. Its first step is twice `lr`."""

    @staticmethod
    def rule(lr: float, betas: tuple[float, float], eps: float) -> GradientTransformation:
        b1, b2 = validation.decay_rates("betas", betas)
        adam = scale_by_adam(b1, b2, eps)

        def update(grads: Tree, state: ScaleByAdamState, params: Tree = None) -> tuple[Tree, Tree]:
            _, state = adam.update(grads, state)
            ahead = tree.map(lambda m, g: m + numerics.times(1 - b1, g), state.mu, grads)
            numerator = numerics.bias_correction(ahead, b1, state.count)
            square = numerics.bias_correction(state.nu, b2, state.count)
            return numerics.divide_by_root(numerator, square, eps, 0.0), state

        return chain(GradientTransformation(adam.init, update), SGD.rule(lr))
