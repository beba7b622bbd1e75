"""What the classes with PyTorch's names have in common."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

from optimcore.optimizers.optimizer import Optimizer
from optimcore.optimizers.rule import Rule
from optimcore.optimizers.state import snapshot
from optimcore.params.forms import dotted
from optimcore.params.parameters import Parameters
from optimcore.transforms.base import GradientTransformation
from optimcore.transforms.combining import per_leaf
from optimcore.transforms.complex import on_real_pairs


def _for_each_parameter(inner: GradientTransformation) -> GradientTransformation:
    return per_leaf(on_real_pairs(inner))


class PerParameterOptimizer(Optimizer):
    """An optimizer whose rule sees one parameter at a time, so that each counts its own steps.

    `foreach` and `capturable` choose among PyTorch's implementations, and mean nothing here.
    """

    _state_keys: ClassVar[Mapping[str, str]] = {}

    def __init__(
        self,
        params: Any,
        rule: Callable[..., GradientTransformation],
        hyperparams: Mapping[str, Any],
        *,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        **options: Any,
    ) -> None:
        if differentiable:
            raise ValueError(
                "differentiable=True is not supported; to differentiate through a step, use the "
                "functional form, such as optimcore.adam(...).update"
            )
        super().__init__(params, rule, hyperparams, **options)

    def _describe(self, rule: Any) -> Rule:
        # A user's subclass reads and writes the checkpoints of the class that it extends.
        ours = next(c for c in type(self).__mro__ if c.__module__.startswith("optimcore."))
        return Rule(rule, ours.__name__, _for_each_parameter, self._state_keys)

    def _keywords(self, value: Any, extra: Any, closure: Any) -> None:
        """These rules take none, so a closure's loss need not reach the kernels."""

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
