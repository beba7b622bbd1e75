"""The `rule` of an optimizer: a transformation, or a function of hyperparameters that makes one."""

import inspect
import math
import numbers
import re
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Any

from optimcore.arrays.cuda import readable
from optimcore.arrays.namespace import array_namespace, dtype_name, is_array
from optimcore.arrays.validation import has_axes
from optimcore.arrays.wording import brief
from optimcore.optimizers import objects
from optimcore.optimizers.instances import Instances
from optimcore.transforms import mistakes
from optimcore.transforms.base import GradientTransformation, with_extra_args_support
from optimcore.transforms.recipes import unrecorded

_SEEDS = ("initial_accumulator_value", "initial_scale")
"""The arguments of the built-in rules that only fill the first state."""

LARGEST_FACTOR = 1e38
"""The most for `_FACTORS` in a built-in rule. Past it float32 overflows, and steps give NaN."""
_FACTORS = ("lr", "learning_rate", "weight_decay", "momentum", "eps", "lambd")


def is_real(value: Any) -> bool:
    """Whether `value` is one real number of any type, other than a bool."""
    if is_array(value):
        return value.ndim == 0 and any(kind in str(value.dtype) for kind in ("float", "int"))
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


class Rule:
    """Builds the transformation, and knows what kind of thing each of its arguments is.

    Args:
        source: A transformation, or a function that returns one.
        name: What messages and checkpoints call it, if not by the function's name.
        wrap: Applied to what the function returns.
        state_keys: Public names for the last fields of the state, in a class.
        seeds: The arguments that only fill the first state, beyond those known by their names.
        lazy_unless: If a gradient of 0 moves neither an element nor its state, the arguments that
            must be 0 for that to hold.
        is_lazy: Whether it is meant for lazy steps alone.

    Attributes:
        is_ready: Whether `source` is a transformation, which has no arguments.
        arguments: The function's parameters, by name.
        rate: The name of the learning rate's argument, if there is one.
        instances: What a user's factory made for each group.
    """

    def __init__(
        self,
        source: Any,
        name: str | None = None,
        wrap: Callable[[Any], GradientTransformation] = with_extra_args_support,
        state_keys: Mapping[str, str] | None = None,
        seeds: Collection[str] = (),
        lazy_unless: Collection[str] | None = None,
        is_lazy: bool = False,
    ) -> None:
        self.lazy_unless, self.is_lazy = lazy_unless, is_lazy
        self.source, self.state_keys, self.wrap = source, state_keys, wrap
        self.is_ready = _is_transformation(source)
        self.instances = Instances(source)
        self.arguments: dict[str, inspect.Parameter] = {}
        self.takes_any_keyword = False
        if not self.is_ready:
            if not callable(source):
                what = "rule must be a transformation or a function that returns one"
                raise mistakes.not_a_rule(what, source)
            if getattr(source, "keeps_hyperparameters", False):
                raise TypeError(
                    "inject_hyperparams keeps the values in its state, where assignments would not "
                    "reach them; pass the inner function itself, or the rule that it builds"
                )
            for argument in inspect.signature(source).parameters.values():
                if argument.kind is argument.VAR_KEYWORD:
                    self.takes_any_keyword = True
                elif argument.kind is not argument.VAR_POSITIONAL:
                    self.arguments[argument.name] = argument
        function = getattr(source, "func", source)
        self.name: str = name or getattr(function, "__name__", "transformation")
        self.rate = next((key for key in ("lr", "learning_rate") if key in self.arguments), None)
        self._types = {name: _types_in(x.annotation) for name, x in self.arguments.items()}
        self._is_built_in = str(getattr(function, "__module__", "")).startswith("optimcore.")
        self.seeds = {*seeds, *(_SEEDS if self._is_built_in else ())}
        if self._is_built_in and self.name in ("rprop", "scale_by_rprop"):
            self.seeds.add("learning_rate")

    def accepts_rate(self, rate: float) -> bool:
        """Whether `rate` is known to be valid without building the rule, which is slow."""
        return self._is_built_in and 0 < rate <= LARGEST_FACTOR

    def check_size(self, name: str, value: Any) -> None:
        """Refuse a number that is finite, but too large to compute with."""
        if not (self._is_built_in and name in _FACTORS):
            return
        if self.is_dynamic_array(name, value) and 0 not in value.shape:
            value = float(readable(array_namespace(value).max(value)))
        if type(value) is float and LARGEST_FACTOR < value < math.inf:
            raise ValueError(f"{name} must be at most {LARGEST_FACTOR}, not {brief(value)}")

    @unrecorded
    def build(self, arguments: Mapping[str, Any]) -> GradientTransformation:
        """Return the transformation for these values, which the function may refuse."""
        built = self.source if self.is_ready else self.source(**arguments)
        if not _is_transformation(built):
            raise mistakes.not_a_rule(f"{self.name} must return a transformation", built)
        return self.wrap(built)

    def is_ours(self, arguments: Any) -> bool:
        """Whether it has no code of a user's with these arguments, and so is pure."""
        if not (self.is_ready or self._is_built_in):
            return False
        functions = objects.functions_in([self.source, arguments])
        return {str(x.__module__).partition(".")[0] for x in functions} == {"optimcore"}

    def spare(self, group: int, arguments: Mapping[str, Any]) -> GradientTransformation:
        """Return a transformation for a check or a probe, which the run will not notice."""
        if self.is_ready or self._is_built_in:
            return self.build(arguments)
        return self.instances.spare(self.build, group, arguments)  # type: ignore[no-any-return]

    def kept(self, group: int, arguments: Mapping[str, Any]) -> GradientTransformation:
        """Return the transformation that takes a group's eager steps."""
        if self.is_ready or self._is_built_in:
            return self.build(arguments)
        return self.instances.current(self.build, group, arguments)  # type: ignore[no-any-return]

    def default(self, name: str) -> Any:
        """Return an argument's default, or `inspect.Parameter.empty`."""
        return self.arguments[name].default if name in self.arguments else inspect.Parameter.empty

    def is_schedule(self, name: str, value: Any) -> bool:
        """Whether `value` is to be called with the step, rather than passed on as a function."""
        if not callable(value):
            return False
        if self._is_built_in and self.state_keys is not None and self._types.get(name) == {"int"}:
            return False
        is_float = self._types.get(name) == {"float"}
        return name == self.rate or is_float or is_real(self.default(name))

    def needs_flag(self, name: str, value: Any) -> bool:
        """Whether `value` must be true or false. An argument with no type may take other words."""
        if declared := self._types.get(name, set()) - {"_empty"}:
            optional = {"None", "NoneType", "Optional", "Union", ""}
            return value is not None and declared - optional == {"bool"}
        is_word = isinstance(value, str) and value.lower() in ("false", "no", "off", "0")
        return is_word and isinstance(self.default(name), bool)

    def is_traced(self, name: str, value: Any) -> bool:
        """Whether `value` is a number that can change without a new trace."""
        if not is_real(value):
            return False
        if self._takes_floats(name):
            return True
        return "int" not in self._types.get(name, ()) and not isinstance(value, numbers.Integral)

    def is_dynamic_array(self, name: str, value: Any) -> bool:
        """Whether `value` is an array in the place of a float, such as a population's rates."""
        is_float = has_axes(value) and dtype_name(value.dtype) in ("float32", "float64")
        return is_float and self._takes_floats(name)

    def _takes_floats(self, name: str) -> bool:
        is_declared = "float" in self._types.get(name, ())
        return name == self.rate or is_declared or isinstance(self.default(name), float)


def _types_in(annotation: Any) -> set[str]:
    """Return the names of the types that an annotation is made of, even if it was left as text."""
    if isinstance(annotation, str):
        return set(re.findall(r"\w+", annotation))
    if isinstance(annotation, type) and not typing.get_origin(annotation):
        kinds = {"float": numbers.Real, "int": numbers.Integral}
        if names := [name for name, kind in kinds.items() if issubclass(annotation, kind)]:
            return {"bool" if annotation is bool else names[-1]}
    origin = typing.get_origin(annotation)
    if origin is Callable:  # What a function takes says nothing of the argument itself.
        return {"Callable"}
    parts = typing.get_args(annotation)[: 1 if origin is typing.Annotated else None]
    own = set() if origin is typing.Annotated else {getattr(annotation, "__name__", "")}
    return own.union(*map(_types_in, parts))


def _is_transformation(value: Any) -> bool:
    has_both = callable(getattr(value, "init", None)) and callable(getattr(value, "update", None))
    return has_both and not mistakes.needs_instance(value)
