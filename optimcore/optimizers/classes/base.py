"""The base classes of optimizers that have a rule of their own, such as `Adam`."""

import inspect
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from optimcore.optimizers import closures
from optimcore.optimizers.optimizer import Optimizer
from optimcore.optimizers.rule import Rule
from optimcore.optimizers.state.by_parameter import StateByParameter
from optimcore.transforms import mistakes
from optimcore.transforms.base import GradientTransformation, with_extra_args_support
from optimcore.transforms.combining import per_leaf
from optimcore.transforms.complex import on_real_pairs

_NOT_ARGUMENTS = ("self", "__class__", "options")


class FixedRuleOptimizer(Optimizer):
    """An optimizer whose class has the rule. `PerParameterOptimizer` describes the hooks."""

    rule: ClassVar[Callable[..., GradientTransformation]]
    state_keys: ClassVar[Mapping[str, str]] = {}
    _name_prefix = ""
    _seeds: ClassVar[tuple[str, ...]] = ()
    _lazy_unless: ClassVar[tuple[str, ...] | None] = None
    _is_lazy: ClassVar[bool] = False
    _extra_keys: ClassVar[tuple[str, ...]] = ()
    """What the rule reads of `step`'s `extra`."""

    def __init__(self, arguments: Mapping[str, Any], *unexpected: Any) -> None:
        kind = type(self)
        if not hasattr(kind, "rule") or not isinstance(arguments, Mapping) or unexpected:
            raise mistakes.not_a_subclass(kind.__name__)
        # What the rule does not name is taken for an option, so `Optimizer` refuses a misspelling.
        options = {name: value for name, value in arguments.items() if name not in _NOT_ARGUMENTS}
        options |= arguments.get("options", {})
        if kind._is_lazy:
            options.setdefault("lazy", True)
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
            if base.__module__ != "optimcore.compat.torch"
            if "rule" in vars(base)
            or (hasattr(base, "rule") and base.__module__.startswith("optimcore."))
        )
        name, seeds = kind._name_prefix + owner.__name__, vars(owner).get("_seeds", ())
        lazy_unless = vars(owner).get("_lazy_unless") if kind.wrap is owner.wrap else None  # type: ignore[attr-defined]
        return Rule(rule, name, kind.wrap, kind.state_keys, seeds, lazy_unless, kind._is_lazy)

    def _keywords(self, value: Any, extra: Any, closure: Any) -> dict[str, Any] | None:
        self._refuse_unread(extra)
        return super()._keywords(value, extra, closure)

    def _refuse_unread(self, extra: Any) -> None:
        if extra is None or getattr(self, "takes_keywords", False):
            return
        if not isinstance(extra, Mapping) or extra.keys() - self._extra_keys:
            raise TypeError(
                f"{type(self).__name__} would ignore extra={reprlib.repr(extra)}; leave it out, or "
                "use a rule that reads it, with Optimizer or a class that sets takes_keywords"
            )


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
            not, which keeps a closure's loss out of the kernels, and `extra` is refused.
    """

    takes_keywords: ClassVar[bool] = False

    def __init__(self, arguments: Mapping[str, Any], *unexpected: Any) -> None:
        """The arguments that the classes share, unless one describes its own.

        - `params`: The parameters, in any form that `Optimizer` takes.
        - `lr`: The learning rate: a number or a schedule.
        - `maximize`: Whether to go uphill.
        - `foreach`, `capturable`, `differentiable`: Ignored. The last must be false, and a step
          during CUDA graph capture is refused.
        - `**options`: Those of `Optimizer`, such as `clip_norm`.
        """
        super().__init__(arguments, *unexpected)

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
        if self.takes_keywords:
            return super()._keywords(value, extra, closure)
        self._refuse_unread(extra)
        options = self._stepper.options
        if not (options.check_finite or options.skips):
            return None
        # The step gets the loss only to fail its check. All ranks must bring the same keywords.
        if value is not None and closures.is_nonfinite(value):
            return {"value": closures.loss_value(value)}
        return None if options.comm is None else {"value": 0.0}

    @property
    def state(self) -> Mapping[Any, dict[str, Any]]:
        """Each parameter's state under PyTorch's keys. Its entries cannot be replaced.

        The key is the parameter's name, its position in a list, or the parameter itself.
        """
        return StateByParameter(self._stepper, self._lock)
