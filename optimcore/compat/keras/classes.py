"""Keras's Adam, SGD and RMSprop."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from optimcore.compat.keras import rules
from optimcore.compat.keras.base import KerasKeywords, OptimizerV2
from optimcore.compat.keras.hooks import ApplyState
from optimcore.optimizers.keywords import Unpack
from optimcore.optimizers.locking import synchronized

_EPSILON = 1e-7
"""What Keras takes for an epsilon of `None` or 0."""


def _correction(beta_1_power: Any, beta_2_power: Any) -> Any:
    return (1 - beta_2_power) ** 0.5 / (1 - beta_1_power)


class _BuiltIn(OptimizerV2):
    def _set_hypers(self, lr: Any, learning_rate: Any, **values: Any) -> None:
        self._set_hyper("learning_rate", learning_rate if lr is None else lr)
        for name, value in values.items():
            self._set_hyper(name, value)
        if "momentum" in values:
            # Keras keeps the slot, and the formula, when a momentum later falls to 0.
            self._began_with_momentum = callable(values["momentum"]) or bool(values["momentum"])

    def _current(self, *names: str) -> list[Any]:
        """Return hyperparameters as this step has them, after any schedule."""
        return [x(self.iterations) if callable(x) else x for x in map(self._get_hyper, names)]

    def _momentum_argument(self, coefficients: dict[str, Any]) -> dict[str, Any]:
        """As in Keras, a momentum counts only where there is a slot for it."""
        has_slot = self._began_with_momentum or self._hyperparameters.current[0]["momentum"]
        return (
            {"momentum": coefficients["momentum"], "_began_with_momentum": True} if has_slot else {}
        )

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
        epsilon: Any = _EPSILON,
        amsgrad: bool = False,
        name: str = "Adam",
        **kwargs: Unpack[KerasKeywords],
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

    def _prepare_local(self, var_device: str, var_dtype: Any, apply_state: ApplyState) -> None:
        super()._prepare_local(var_device, var_dtype, apply_state)
        local, t = apply_state[var_device, var_dtype], self.iterations + 1
        b1, b2, local["epsilon"] = self._current("beta_1", "beta_2", "epsilon")
        local["lr"] = local["lr_t"] * _correction(b1**t, b2**t)
        for name, beta in (("beta_1", b1), ("beta_2", b2)):
            local |= {f"{name}_t": beta, f"{name}_power": beta**t, f"one_minus_{name}_t": 1 - beta}

    def _rule_arguments(self, coefficients: dict[str, Any]) -> dict[str, Any]:
        b1, b2, t = coefficients["beta_1_t"], coefficients["beta_2_t"], self.iterations + 1
        # The rule corrects the bias by the count, so the rate makes up for any other powers.
        asked = _correction(coefficients["beta_1_power"], coefficients["beta_2_power"])
        return super()._rule_arguments(coefficients) | {
            "learning_rate": coefficients["lr_t"] * (asked / _correction(b1**t, b2**t)),
            "beta_1": b1,
            "beta_2": b2,
            "epsilon": coefficients["epsilon"],
        }

    @synchronized
    def set_weights(self, weights: Iterable[Any]) -> None:
        """As in the base, but drop the `vhat` block that older Keras saved even without amsgrad."""
        given, count = list(weights), len(self._variables)
        if not self.amsgrad and len(given) == len(self.weights) + count:
            del given[1 + 2 * count : 1 + 3 * count]
        super().set_weights(given)


class SGD(_BuiltIn):
    """`v = momentum * v - lr * g`, and `p += v`, or with `nesterov`, `p += momentum * v - lr * g`.

    The slot `momentum` holds `v`. By default it is `lazy`. `OptimizerV2` describes the keywords.
    """

    _rule = staticmethod(rules.sgd_rule)
    _slot_names: ClassVar[Mapping[str, str]] = {"trace": "momentum"}

    def _has_lazy_step(self) -> bool:
        return True

    def __init__(
        self,
        learning_rate: Any = 0.01,
        momentum: Any = 0.0,
        nesterov: bool = False,
        name: str = "SGD",
        **kwargs: Unpack[KerasKeywords],
    ) -> None:
        super().__init__(name, **kwargs)
        self._set_hypers(
            kwargs.get("lr"), learning_rate, momentum=momentum, nesterov=bool(nesterov)
        )

    def _prepare_local(self, var_device: str, var_dtype: Any, apply_state: ApplyState) -> None:
        super()._prepare_local(var_device, var_dtype, apply_state)
        [apply_state[var_device, var_dtype]["momentum"]] = self._current("momentum")

    def _rule_arguments(self, coefficients: dict[str, Any]) -> dict[str, Any]:
        return super()._rule_arguments(coefficients) | self._momentum_argument(coefficients)


class RMSprop(_BuiltIn):
    """`rms = rho * rms + (1 - rho) * g**2`, and `p -= lr * g / (sqrt(rms) + epsilon)`.

    With `momentum`, its slot sums those steps, and `epsilon` is under the root. With `centered`,
    the square of `mg`, the gradients' average, is taken from `rms`. With `momentum`, it is `lazy`
    by default. `OptimizerV2` describes the keywords.
    """

    _rule = staticmethod(rules.rmsprop_rule)
    _slot_names: ClassVar[Mapping[str, str]] = {"nu": "rms", "trace": "momentum", "mu": "mg"}

    def _has_lazy_step(self) -> bool:
        return bool(self._hyperparameters.value(0, "_began_with_momentum"))

    def __init__(
        self,
        learning_rate: Any = 0.001,
        rho: Any = 0.9,
        momentum: Any = 0.0,
        epsilon: Any = _EPSILON,
        centered: bool = False,
        name: str = "RMSprop",
        **kwargs: Unpack[KerasKeywords],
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

    def _prepare_local(self, var_device: str, var_dtype: Any, apply_state: ApplyState) -> None:
        super()._prepare_local(var_device, var_dtype, apply_state)
        local, names = apply_state[var_device, var_dtype], ("rho", "momentum", "epsilon")
        local.update(zip(names, self._current(*names), strict=True))
        local.update(neg_lr_t=-local["lr_t"], one_minus_rho=1 - local["rho"])

    def _rule_arguments(self, coefficients: dict[str, Any]) -> dict[str, Any]:
        momentum = self._momentum_argument(coefficients)
        total = coefficients["rho"] + coefficients["one_minus_rho"]
        if not momentum and not math.isclose(total, 1, rel_tol=1e-6):
            raise ValueError("rho and one_minus_rho of apply_state must add up to 1; set both")
        own = {name: coefficients[name] for name in ("rho", "epsilon")}
        return super()._rule_arguments(coefficients) | momentum | own

    def set_weights(self, weights: Iterable[Any]) -> None:
        """As in the base, but also take the list of older Keras, which lacks `iterations`."""
        given = list(weights)
        super().set_weights([0, *given] if len(given) + 1 == len(self.weights) else given)
