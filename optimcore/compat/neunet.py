"""A replacement for `neunet.optim`, with its names, defaults and numbers.

Every class also takes the options of `optimcore.Optimizer`.
"""

from collections.abc import Iterable
from typing import Any

from optimcore import tree
from optimcore.arrays import validation
from optimcore.arrays.interrupts import uninterrupted
from optimcore.compat.counts import write_count
from optimcore.optimizers.classes import sgd
from optimcore.optimizers.classes.base import FixedRuleOptimizer
from optimcore.optimizers.keywords import OptionKeywords, Unpack
from optimcore.optimizers.optimizer import Optimizer
from optimcore.optimizers.param_groups import assign_to_all
from optimcore.optimizers.read_only import ReadOnlyList
from optimcore.optimizers.state import recoding
from optimcore.optimizers.state.filling import Filling
from optimcore.optimizers.state.flat import own_copy
from optimcore.optimizers.state.snapshot import form_of
from optimcore.params.clearing import clear_gradients
from optimcore.transforms import numerics
from optimcore.transforms.adadelta import scale_by_adadelta
from optimcore.transforms.adagrad import scale_by_rss
from optimcore.transforms.adam import ScaleByAdamState, scale_by_adam
from optimcore.transforms.adamax import scale_by_adamax
from optimcore.transforms.base import EmptyState, GradientTransformation, ScalarOrSchedule
from optimcore.transforms.combining import chain
from optimcore.transforms.rmsprop import scale_by_rms
from optimcore.transforms.scaling import scale, scale_by_learning_rate
from optimcore.transforms.weight_decay import add_decayed_weights
from optimcore.tree import Tree

__all__ = ["SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "Momentum", "NAdam", "RMSprop"]


def _hyperparameter(name: str) -> Any:
    def assign(self: Optimizer, value: Any) -> None:
        with self._lock:
            assign_to_all(self._stepper, name, value)

    return property(
        lambda self: self.param_groups[0][name],
        assign,
        doc="An assignment is checked, and holds from the next step.",
    )


class _Slots(ReadOnlyList):
    """The live arrays of `m` or `v`. What is assigned to an entry is copied into its array."""

    refusal = "m and v have one array for each parameter; assign to an entry, or to the whole list"

    def __init__(self, leaves: list[Any]) -> None:
        super().__init__(map(recoding.shown, leaves))
        self._leaves = leaves

    def __setitem__(self, key: Any, value: Any) -> None:
        chosen = range(len(self))[key]
        positions, values = (chosen, list(value)) if type(chosen) is range else ([chosen], [value])
        slots = [self[position] for position in positions]
        found, expected = list(map(form_of, values)), list(map(form_of, slots))
        if found != expected:
            raise ValueError(f"the new arrays have {found}, and must have {expected}")
        filling = Filling()
        for position, slot, new in zip(positions, slots, values, strict=True):
            recoding.fill(filling, self._leaves[position], own_copy(new, like=slot))
        with uninterrupted():
            filling.write()
            for position in positions:
                list.__setitem__(self, position, recoding.shown(self._leaves[position]))


def _slots(key: str) -> Any:
    def read(self: Optimizer) -> _Slots:
        with self._lock:
            state = self._state_to_show()
            return _Slots([state.of_parameter(i).get(key) for i in range(len(state.specs))])

    def assign(self: Optimizer, values: Iterable[Any]) -> None:
        with self._lock:
            self._refuse_while_busy("the setter of m or v")
            read(self)[:] = values

    return property(
        read,
        assign,
        doc="One array for each of `params`, live unless it is decoded. It can be assigned.",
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
        """The number of steps, which is the same for all parameters. It can be assigned."""
        return self.steps

    @t.setter
    def t(self, value: Any) -> None:
        with self._lock:
            self._refuse_while_busy("the setter of t")
            write_count(self._stepper, validation.whole("t", value))


class SGD(_NeunetOptimizer):
    """`p -= lr * g`."""

    _lazy_unless = ()

    def __init__(
        self, params: Any, lr: ScalarOrSchedule = 0.01, **options: Unpack[OptionKeywords]
    ) -> None:
        super().__init__(locals())

    @staticmethod
    def rule(lr: float) -> GradientTransformation:
        return scale_by_learning_rate(validation.non_negative("lr", lr))


class Momentum(_NeunetOptimizer):
    """`m = momentum * m + (1 - momentum) * g`, and `p -= lr * m`."""

    momentum = _hyperparameter("momentum")
    m = _slots("m")

    def __init__(
        self,
        params: Any,
        lr: ScalarOrSchedule = 0.01,
        momentum: ScalarOrSchedule = 0.9,
        **options: Unpack[OptionKeywords],
    ) -> None:
        super().__init__(locals())

    rule = staticmethod(sgd.Momentum.rule)

    def zero_grad(self, set_to_none: bool = False) -> None:
        """Leave zeros, so that a parameter that gets no new gradient coasts on its momentum."""
        set_to_none = validation.flag("set_to_none", set_to_none or False)
        clear_gradients(self._stepper.parameters, set_to_none, in_place=False)


class _TwoMoments(_NeunetOptimizer):
    betas = _hyperparameter("betas")
    eps = _hyperparameter("eps")
    m, v = _slots("m"), _slots("v")


class Adam(_TwoMoments):
    """PyTorch's Adam, with one count for all parameters. The decay is added to the gradient."""

    weight_decay = _hyperparameter("weight_decay")

    def __init__(
        self,
        params: Any,
        lr: ScalarOrSchedule = 0.01,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: ScalarOrSchedule = 1e-8,
        weight_decay: ScalarOrSchedule = 0.0,
        **options: Unpack[OptionKeywords],
    ) -> None:
        super().__init__(locals())

    @staticmethod
    def rule(
        lr: float, betas: tuple[float, float], eps: float, weight_decay: float = 0.0
    ) -> GradientTransformation:
        b1, b2 = validation.decay_rates("betas", betas)
        adam, decay = scale_by_adam(b1, b2, eps), add_decayed_weights(weight_decay)

        # The decay is no link of the chain, since pickles hold the state of two links.
        def update(grads: Tree, state: ScaleByAdamState, params: Tree = None) -> tuple[Tree, Tree]:
            if weight_decay != 0:
                grads, _ = decay.update(grads, EmptyState(), params)
            return adam.update(grads, state)

        return chain(GradientTransformation(adam.init, update), SGD.rule(lr))


class AdamW(_TwoMoments):
    """PyTorch's AdamW, with one count for all parameters."""

    weight_decay = _hyperparameter("weight_decay")

    def __init__(
        self,
        params: Any,
        lr: ScalarOrSchedule = 0.01,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: ScalarOrSchedule = 1e-8,
        weight_decay: ScalarOrSchedule = 0.01,
        **options: Unpack[OptionKeywords],
    ) -> None:
        super().__init__(locals())

    @staticmethod
    def rule(
        lr: float, betas: tuple[float, float], eps: float, weight_decay: float
    ) -> GradientTransformation:
        b1, b2 = validation.decay_rates("betas", betas)
        return chain(scale_by_adam(b1, b2, eps), add_decayed_weights(weight_decay), SGD.rule(lr))


class RMSprop(_NeunetOptimizer):
    """`m = alpha * m + (1 - alpha) * g**2`, and `p -= lr * g / (sqrt(m) + eps)`."""

    alpha = _hyperparameter("alpha")
    eps = _hyperparameter("eps")
    m = _slots("v")

    def __init__(
        self,
        params: Any,
        lr: ScalarOrSchedule = 0.01,
        alpha: ScalarOrSchedule = 0.99,
        eps: ScalarOrSchedule = 1e-8,
        **options: Unpack[OptionKeywords],
    ) -> None:
        super().__init__(locals())

    @staticmethod
    def rule(lr: float, alpha: float, eps: float) -> GradientTransformation:
        alpha = validation.fraction("alpha", alpha)
        return chain(scale_by_rms(alpha, eps, eps_in_sqrt=False), SGD.rule(lr))


class Adagrad(_NeunetOptimizer):
    """`m += g**2`, and `p -= lr * g / (sqrt(m) + eps)`."""

    eps = _hyperparameter("eps")
    m = _slots("sum_of_squares")
    _lazy_unless = ()

    def __init__(
        self,
        params: Any,
        lr: ScalarOrSchedule = 0.01,
        eps: ScalarOrSchedule = 1e-8,
        **options: Unpack[OptionKeywords],
    ) -> None:
        super().__init__(locals())

    @staticmethod
    def rule(lr: float, eps: float) -> GradientTransformation:
        return chain(scale_by_rss(0.0, eps, eps_in_sqrt=False), SGD.rule(lr))


class Adadelta(_NeunetOptimizer):
    """PyTorch's Adadelta at a rate of 1: as in neunet, `lr` is kept and never read."""

    rho = _hyperparameter("rho")
    eps = _hyperparameter("eps")
    m, v = _slots("e_g"), _slots("e_x")

    def __init__(
        self,
        params: Any,
        lr: ScalarOrSchedule = 1.0,
        rho: ScalarOrSchedule = 0.9,
        eps: ScalarOrSchedule = 1e-6,
        **options: Unpack[OptionKeywords],
    ) -> None:
        super().__init__(locals())

    @staticmethod
    def rule(lr: float, rho: float, eps: float) -> GradientTransformation:
        return chain(scale_by_adadelta(rho, eps), scale(-1.0))


class _AdamVariant(_TwoMoments):
    def __init__(
        self,
        params: Any,
        lr: ScalarOrSchedule = 0.002,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: ScalarOrSchedule = 1e-8,
        **options: Unpack[OptionKeywords],
    ) -> None:
        super().__init__(locals())


class Adamax(_AdamVariant):
    """`v = max(b2 * v, abs(g))`, and `p -= lr * m / (1 - b1**t) / (v + eps)`."""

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
