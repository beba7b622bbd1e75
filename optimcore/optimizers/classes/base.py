"""The base classes of optimizers that have a rule of their own, such as `Adam`."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

from optimcore.optimizers.optimizer import Optimizer
from optimcore.optimizers.rule import Rule
from optimcore.optimizers.state import snapshot
from optimcore.params.forms import dotted
from optimcore.params.parameters import Parameters
from optimcore.transforms.base import GradientTransformation, with_extra_args_support
from optimcore.transforms.combining import per_leaf
from optimcore.transforms.complex import on_real_pairs

_NOT_ARGUMENTS = ("self", "__class__", "options")


class FixedRuleOptimizer(Optimizer):
    """An optimizer whose class has the rule. `PerParameterOptimizer` describes the hooks."""

    rule: ClassVar[Callable[..., GradientTransformation]]
    state_keys: ClassVar[Mapping[str, str]] = {}
    _name_prefix = ""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        kind = type(self)
        if not hasattr(kind, "rule") or not isinstance(arguments, Mapping):
            raise TypeError(
                f"{kind.__name__} needs a static method `rule`, and an __init__(self, params, ..., "
                "**options) that calls super().__init__(locals())"
            )
        # What the rule does not name is taken for an option, so `Optimizer` refuses a misspelling.
        options = {name: value for name, value in arguments.items() if name not in _NOT_ARGUMENTS}
        options |= arguments.get("options", {})
        params = options.pop("params", None)
        names = inspect.signature(kind.rule).parameters
        hyperparams = {name: options.pop(name) for name in names if name in options}
        super().__init__(params, kind.rule, hyperparams, **self._without_ignored(**options))

    def _without_ignored(self, **options: Any) -> dict[str, Any]:
        return options

    @staticmethod
    def wrap(tx: GradientTransformation) -> GradientTransformation:
        return with_extra_args_support(tx)

    def _describe(self, rule: Any) -> Rule:
        # A user's subclass that keeps the rule reads and writes the checkpoints of its parent.
        kind = type(self)
        owner = next(
            base
            for base in kind.__mro__
            if "rule" in vars(base)
            or (hasattr(base, "rule") and base.__module__.startswith("optimcore."))
        )
        return Rule(rule, kind._name_prefix + owner.__name__, kind.wrap, kind.state_keys)


class PerParameterOptimizer(FixedRuleOptimizer):
    """The base of `Adam` and its like, in which each parameter has its own state and count.

    A subclass writes `__init__(self, params, ..., **options)`, which calls
    `super().__init__(locals())`. Checkpoints bear the name of the class that defines `rule`.

    Args:
        arguments: The subclass's `locals()`. Apart from `params` and `options`, each must be an
            argument of `rule` or an option of `Optimizer`. PyTorch's `foreach`, `capturable` and
            `differentiable=False` are accepted too, and have no effect.

    Attributes:
        rule: A static method that takes the hyperparameters, and returns the transformation for
            one array. An argument annotated `float` may be given a schedule.
        state_keys: The keys in `state` and in checkpoints, by the names of the state's fields. A
            field that is not listed keeps its name.
        wrap: A static method that turns what `rule` returns into the transformation for the whole
            tree. The default runs it on each array, and on a complex one as pairs of reals.
        takes_keywords: Whether `update` gets the `value` and `extra` of `step`. By default it does
            not, which keeps a closure's loss out of the kernels.
    """

    takes_keywords: ClassVar[bool] = False

    def _without_ignored(
        self,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        **options: Any,
    ) -> dict[str, Any]:
        if differentiable:
            raise ValueError(
                "differentiable=True is not supported; to differentiate through a step, use the "
                "functional form, such as optimcore.adam(...).update"
            )
        return options

    @staticmethod
    def wrap(tx: GradientTransformation) -> GradientTransformation:
        return per_leaf(on_real_pairs(tx))

    def _keywords(self, value: Any, extra: Any, closure: Any) -> dict[str, Any] | None:
        return super()._keywords(value, extra, closure) if self.takes_keywords else None

    @property
    def state(self) -> Mapping[Any, dict[str, Any]]:
        """Each parameter's state under PyTorch's keys. It is only to be read.

        The key is the parameter's name, its position in a list, or the parameter itself.
        """
        stepper = self._stepper
        live = snapshot.state_dict(stepper, stepper.current_state(), keep=lambda leaf: leaf)
        return _ByParameter(live["state"], stepper.parameters)


class _ByParameter(Mapping[Any, dict[str, Any]]):
    def __init__(self, by_name: dict[str, dict[str, Any]], parameters: Parameters) -> None:
        self._by_name, self._parameters = by_name, parameters

    def __getitem__(self, key: Any) -> dict[str, Any]:
        parameters = self._parameters
        if isinstance(key, str | int | tuple):
            name = dotted(key if isinstance(key, tuple) else (key,))
            if name not in self._by_name and isinstance(key, int) and 0 <= key < len(self):
                name = parameters.names[key]
            return self._by_name[name]
        for name, held in zip(
            parameters.names, parameters.objects or parameters.data(), strict=True
        ):
            if held is key:
                return self._by_name[name]
        raise KeyError(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def __repr__(self) -> str:
        return repr(self._by_name)
