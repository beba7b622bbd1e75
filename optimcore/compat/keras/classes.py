"""Keras's Adam, SGD and RMSprop."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from optimcore.compat.keras import rules
from optimcore.compat.keras.base import OptimizerV2
from optimcore.optimizers.locking import synchronized

_EPSILON = 1e-7
"""What Keras takes for an epsilon of `None` or 0."""


class _BuiltIn(OptimizerV2):
    def _set_hypers(self, lr: Any, learning_rate: Any, **values: Any) -> None:
        self._set_hyper("learning_rate", learning_rate if lr is None else lr)
        for name, value in values.items():
            self._set_hyper(name, value)
        if "momentum" in values:
            # Keras keeps the slot, and the formula, when a momentum later falls to 0.
            self._began_with_momentum = callable(values["momentum"]) or bool(values["momentum"])

    def get_config(self) -> dict[str, Any]:
        """Return the constructor's arguments, as JSON values."""
        arguments = self._hyperparameters.rule.arguments
        names = [name for name in arguments if name != "clipnorm" and not name.startswith("_")]
        return super().get_config() | {name: self._serialize_hyperparameter(name) for name in names}


class Adam(_BuiltIn):
    """`p -= lr * sqrt(1 - beta_2**t) / (1 - beta_1**t) * m / (sqrt(v) + epsilon)`.

    The slots are `m` and `v`. With `amsgrad`, `vhat` is the largest `v` so far, and replaces it.
    `OptimizerV2` describes the keywords.
    """

    _rule = staticmethod(rules.adam_rule)
    _slot_names: ClassVar[Mapping[str, str]] = {"mu": "m", "nu": "v", "nu_max": "vhat"}

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: Any = 0.9,
        beta_2: Any = 0.999,
        epsilon: float | None = _EPSILON,
        amsgrad: bool = False,
        name: str = "Adam",
        **kwargs: Any,
    ) -> None:
        super().__init__(name, **kwargs)
        self._set_hypers(
            kwargs.get("lr"),
            learning_rate,
            beta_1=beta_1,
            beta_2=beta_2,
            epsilon=epsilon or _EPSILON,
            amsgrad=bool(amsgrad),
        )

    @synchronized
    def set_weights(self, weights: Iterable[Any]) -> None:
        """As in the base, but drop the `vhat` block that older Keras saved even without amsgrad."""
        given, count = list(weights), len(self._variables)
        if not self.amsgrad and len(given) == len(self.weights) + count:
            del given[1 + 2 * count : 1 + 3 * count]
        super().set_weights(given)


class SGD(_BuiltIn):
    """`v = momentum * v - lr * g`, and `p += v`, or with `nesterov`, `p += momentum * v - lr * g`.

    The slot `momentum` holds `v`. `OptimizerV2` describes the keywords.
    """

    _rule = staticmethod(rules.sgd_rule)
    _slot_names: ClassVar[Mapping[str, str]] = {"trace": "momentum"}

    def __init__(
        self,
        learning_rate: Any = 0.01,
        momentum: Any = 0.0,
        nesterov: bool = False,
        name: str = "SGD",
        **kwargs: Any,
    ) -> None:
        super().__init__(name, **kwargs)
        self._set_hypers(
            kwargs.get("lr"), learning_rate, momentum=momentum, nesterov=bool(nesterov)
        )


class RMSprop(_BuiltIn):
    """`rms = rho * rms + (1 - rho) * g**2`, and `p -= lr * g / (sqrt(rms) + epsilon)`.

    With `momentum`, its slot sums those steps, and `epsilon` is under the root. With `centered`,
    the square of `mg`, the gradients' average, is taken from `rms`. `OptimizerV2` describes the
    keywords.
    """

    _rule = staticmethod(rules.rmsprop_rule)
    _slot_names: ClassVar[Mapping[str, str]] = {"nu": "rms", "trace": "momentum", "mu": "mg"}

    def __init__(
        self,
        learning_rate: Any = 0.001,
        rho: Any = 0.9,
        momentum: Any = 0.0,
        epsilon: float | None = _EPSILON,
        centered: bool = False,
        name: str = "RMSprop",
        **kwargs: Any,
    ) -> None:
        super().__init__(name, **kwargs)
        self._set_hypers(
            kwargs.get("lr"),
            learning_rate,
            rho=rho,
            momentum=momentum,
            epsilon=epsilon or _EPSILON,
            centered=bool(centered),
        )

    def set_weights(self, weights: Iterable[Any]) -> None:
        """As in the base, but also take the list of older Keras, which lacks `iterations`."""
        given = list(weights)
        super().set_weights([0, *given] if len(given) + 1 == len(self.weights) else given)
