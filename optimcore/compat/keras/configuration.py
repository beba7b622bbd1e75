"""The half of OptimizerV2 that needs no variables: hyperparameters as attributes, and configs."""

import dataclasses
import inspect
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

from optimcore.arrays import validation
from optimcore.compat.keras import rules
from optimcore.compat.keras.own_state import SubclassState
from optimcore.optimizers.hyperparameters import Hyperparameters
from optimcore.optimizers.locking import synchronized
from optimcore.optimizers.optimizer import Optimizer
from optimcore.optimizers.options import Options
from optimcore.optimizers.rule import Rule, is_real
from optimcore.optimizers.spelling import unknown_argument
from optimcore.params import sparse_formats
from optimcore.transforms.base import GradientTransformation

# Keras's names for two of the options. Its `clipnorm` is for each array, and belongs to the rule.
_CLIP_OPTIONS = {"clipvalue": "clip_value", "global_clipnorm": "clip_norm"}
_CLIPS = ("clipnorm", *_CLIP_OPTIONS)
_OTHER_OPTIONS = [
    field.name for field in dataclasses.fields(Options) if field.name not in _CLIP_OPTIONS.values()
]
_MADE_WITH_VARIABLES = ("_stepper", "_schedulers")


class _Polled(NamedTuple):
    """A function of no arguments, which Keras takes for any hyperparameter, as a schedule.

    Users' pickles name this class.
    """

    function: Callable[[], Any]

    def __call__(self, step: int) -> Any:
        return self.function()


def _needs_no_step(value: Any) -> bool:
    try:
        return not inspect.signature(value).parameters
    except (TypeError, ValueError):
        return False


def _check_lazy(options: Options) -> None:
    """Refuse at once what a step would, though there may be no variables yet."""
    if options.lazy and options.update_every > 1:
        raise ValueError(
            "update_every cannot go with lazy=True, since its sum of gradients is dense; join the "
            "Rows yourself, or leave lazy out"
        )


class Configurable(Optimizer):
    """An `Optimizer` that is set up first, and meets its variables later."""

    _rule: ClassVar[Callable[..., GradientTransformation]] = staticmethod(rules.counting_rule)
    _slot_names: ClassVar[Mapping[str, str]] = {}
    """Keras's names for the fields of the rule's state, in the order of `get_weights`."""
    _has_lazy_keyword = False

    def __init__(self, name: str, **kwargs: Any) -> None:
        known = [*_CLIPS, "lr", "decay", *_OTHER_OPTIONS]
        known += ["gradient_aggregator", "gradient_transformers", "overrides"]
        for key in kwargs:
            if key not in known:
                arguments = self._describe(type(self)._rule).arguments
                raise unknown_argument(type(self).__name__, key, [*arguments, *known])
        self._name = name
        self._variables: list[Any] = []
        self._own = SubclassState()
        self._first_iterations = 0
        self._has_lazy_keyword = "lazy" in kwargs
        self._first_options = Options(**{k: v for k, v in kwargs.items() if k in _OTHER_OPTIONS})
        _check_lazy(self._first_options)
        self._first_hyperparameters = Hyperparameters(self._describe(type(self)._rule), {})
        self._first_hyperparameters.add_group({}, 0)
        self._first_hyperparameters.set_overrides(kwargs.pop("overrides", None))
        for key, value in kwargs.items():
            if key not in _OTHER_OPTIONS and value is not None:
                setattr(self, key, value)

    def _class_rule(self) -> Any:
        return type(self)._rule

    def _describe(self, rule: Any) -> Rule:
        ours = next(c for c in type(self).__mro__ if c.__module__.startswith("optimcore."))
        return Rule(rule, f"keras.{ours.__name__}", state_keys=self._slot_names)

    def _count(self) -> int:
        return self.steps if self._variables else self._first_iterations

    def _options(self) -> Options:
        options = self._stepper.options if self._variables else self._first_options
        if self._is_lazy_given():
            return options
        # A window's sum of gradients is dense, so the default gives way to `update_every`.
        lazy = self._has_lazy_step() and options.update_every == 1
        return options if lazy == options.lazy else dataclasses.replace(options, lazy=lazy)

    def _chosen_options(self) -> dict[str, Any]:
        """Return the options that differ from their defaults, and `lazy` only if it was given."""
        options = self._options()
        chosen = {name: value for name, value in options.changed().items() if name != "lazy"}
        return chosen | {"lazy": bool(options.lazy)} if self._is_lazy_given() else chosen

    def _has_lazy_step(self) -> bool:
        """Whether tf-keras's sparse step leaves the other rows, and their slots, as they are."""
        return False

    def _is_lazy_given(self) -> bool:
        """Whether `lazy` comes from a keyword or an assignment, perhaps that of a loaded run."""
        is_assigned = bool(self._variables) and "lazy" in self._stepper.assigned_options
        return self._has_lazy_keyword or is_assigned

    @synchronized
    def _follow_default_lazy(self, grads: Iterable[Any]) -> None:
        """Hand the class's default to the step, once a gradient is sparse or a closure hides it.

        A run with dense gradients is thus never lazy, and can load one that had `update_every`.
        """
        options = self._options()
        if options.lazy == self._stepper.options.lazy or self._busy:
            return
        if any(callable(grad) or sparse_formats.is_sparse(grad) for grad in grads):
            self._stepper.reconfigure(options=options)

    def _set_options(self, options: Options, assigned: str) -> None:
        if assigned != "lazy" and not self._is_lazy_given():
            options = dataclasses.replace(options, lazy=False)
        _check_lazy(options)
        if self._variables:
            super()._set_options(options, assigned)
        self._first_options = options
        self._has_lazy_keyword |= assigned == "lazy"

    @property
    def _hyperparameters(self) -> Hyperparameters:
        return self._stepper.hyperparameters if self._variables else self._first_hyperparameters

    def _is_hyper(self, name: str) -> bool:
        if "_first_hyperparameters" not in vars(self):
            return False
        arguments = self._first_hyperparameters.rule.arguments
        return name in arguments or name in _CLIP_OPTIONS or name in self._own.hyper

    def __getattr__(self, name: str) -> Any:
        if self._is_hyper(name):
            return self._get_hyper(name)
        if name == "_hyper":
            names = [*self._hyperparameters.given[0], *self._own.hyper]
            return types.MappingProxyType({key: self._get_hyper(key) for key in names})
        if name in _MADE_WITH_VARIABLES:
            raise ValueError("this optimizer has seen no variables yet; call build(var_list) first")
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_hyper(name):
            self._set_hyper(name, value)
        else:
            super().__setattr__(name, value)

    @property
    def lr(self) -> Any:
        """Another name for `learning_rate`."""
        return self._get_hyper("learning_rate")

    @lr.setter
    def lr(self, value: Any) -> None:
        self._set_hyper("learning_rate", value)

    def _rates(self) -> dict[str, float]:
        decay, rates = self._by_parameter("decay"), super()._rates()
        return {name: rate / (1 + decay[name] * self.steps) for name, rate in rates.items()}

    @property
    def _initial_decay(self) -> Any:
        return self._get_hyper("decay")

    @synchronized
    def _set_hyper(self, name: str, value: Any) -> None:
        """Set a hyperparameter, which from then on is an attribute too."""
        if name in ("clipnorm", "global_clipnorm") and value is not None:
            other = "clipnorm" if name == "global_clipnorm" else "global_clipnorm"
            if self._get_hyper(other) is not None:
                raise ValueError("clipnorm and global_clipnorm cannot both be set; make one None")
        if callable(value) and _needs_no_step(value):
            value = _Polled(value)
        if name in _CLIP_OPTIONS:
            limit: Any = None if value is None else validation.positive(name, value)
            options = dataclasses.replace(self._options(), **{_CLIP_OPTIONS[name]: limit})
            self._set_options(options, _CLIP_OPTIONS[name])
        elif name not in self._hyperparameters.rule.arguments:
            self._own.hyper[name] = value
        elif name == "learning_rate" and self._variables:
            self._hyperparameters.assign_rate(range(1), value, self.steps)
        else:
            self._hyperparameters.assign({0: {name: value}}, self._count())

    def _get_hyper(self, name: str, dtype: Any = None) -> Any:
        """Return a hyperparameter. A Python number suits every `dtype`, so that is not used."""
        if name in _CLIP_OPTIONS:
            return getattr(self._options(), _CLIP_OPTIONS[name])
        if name in self._hyperparameters.rule.arguments:
            value = self._hyperparameters.value(0, name)
        else:
            value = self._own.hyper[name]
        return value.function() if isinstance(value, _Polled) else value

    def _decayed_lr(self, var_dtype: Any = None) -> Any:
        """Return the rate of the next step, after any schedule and `decay`."""
        rate, count = self.lr, self._count()
        rate = validation.scheduled_rate(rate, count) if callable(rate) else rate
        return rules.decayed(rate, self._get_hyper("decay"), count)

    def _serialize_hyperparameter(self, name: str) -> Any:
        """Return a hyperparameter as a JSON value."""
        value = self._get_hyper(name)
        if hasattr(value, "get_config"):
            return {"class_name": type(value).__name__, "config": value.get_config()}
        if callable(value):
            raise ValueError(
                f"{name} is a function of the step, which a config cannot hold; use an object "
                "with __call__ and get_config"
            )
        return value.item() if hasattr(value, "item") and is_real(value) else value

    def get_config(self) -> dict[str, Any]:
        """Return the constructor's arguments, as JSON values."""
        clips = {name: limit for name in _CLIPS if (limit := self._get_hyper(name)) is not None}
        options = {k: v for k, v in self._chosen_options().items() if k in _OTHER_OPTIONS}
        return {"name": self._name, **clips, **options}

    @classmethod
    def from_config(
        cls, config: Mapping[str, Any], custom_objects: Mapping[str, Any] | None = None
    ) -> Any:
        """Return a fresh optimizer. `custom_objects` gives the class of a schedule by its name."""
        arguments = dict(config)
        for name, value in config.items():
            if isinstance(value, Mapping) and "class_name" in value:
                kind = (custom_objects or {}).get(value["class_name"])
                if kind is None:
                    raise ValueError(
                        f"{name} is a {value['class_name']}; pass that class in custom_objects"
                    )
                restore = getattr(kind, "from_config", None)
                arguments[name] = restore(value["config"]) if restore else kind(**value["config"])
        return cls(**arguments)
