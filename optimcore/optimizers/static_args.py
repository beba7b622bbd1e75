"""The arguments of a rule that a trace depends on, as `static_argnums` are for `jax.jit`."""

import functools
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from optimcore.arrays.memory import Place
from optimcore.arrays.namespace import Array, is_complex
from optimcore.optimizers.overrides import Subgroup
from optimcore.optimizers.rule import Rule
from optimcore.transforms.base import GradientTransformation
from optimcore.tree import Tree, leaves

_IMMUTABLE = (int, float, str, bytes, type, types.NoneType, types.FunctionType, np.dtype)


@dataclass(frozen=True)
class Dynamic:
    """Stands, in a template, for the dynamic argument at this position."""

    position: int


@dataclass(frozen=True)
class DynamicArray:
    """Stands for the array `DynamicArrays[key]`. Any other of its `form` traces alike."""

    key: tuple[int, str, int]
    form: tuple[tuple[int, ...], str, Place]


class DynamicArrays(dict[tuple[int, str, int], Array]):
    """The arrays that stand for floats, by group, argument and item. A trace is tied to one."""

    def __eq__(self, other: object) -> bool:
        return self is other or not (self or other)


@dataclass(frozen=True)
class Scaled:
    """Stands for a rate times its `lr_scale`. The step multiplies them, so Python need not."""

    rate: Any
    scale: Dynamic


def key_of(template: Any) -> Any:
    """Return a value that is equal only for templates that trace alike."""
    if isinstance(template, dict):
        return type(template), [(key, key_of(item)) for key, item in template.items()]
    if isinstance(template, list | tuple):
        return type(template), list(map(key_of, template))
    if isinstance(template, (Dynamic, DynamicArray, *_IMMUTABLE)):
        return type(template), template
    return object()  # An array may have been edited in place, so it equals no earlier one.


@dataclass(frozen=True)
class StaticArgs:
    """The static arguments of all subgroups. Without overrides, those are the groups.

    Attributes:
        rule: What they are for.
        dynamic_count: The number of dynamic arguments.
        keys: For each subgroup, what is compared of each argument.
        templates: For each subgroup, its arguments with a `Dynamic` for each dynamic number.
        subgroups: Which they are.
        splits: For each group that has several, its tree with each parameter's label.
        arrays: Where each step finds the dynamic arrays.
        local_options: For each subgroup, the options that its group and its overrides set.
        of_name: With overrides, each parameter's subgroup.
    """

    rule: Rule
    dynamic_count: int
    keys: list[dict[str, Any]]
    templates: list[dict[str, Any]] = field(compare=False)
    subgroups: Sequence[Subgroup]
    splits: Mapping[int, Tree] = field(compare=False)
    arrays: DynamicArrays
    local_options: list[dict[str, Any]]
    of_name: Mapping[str, Subgroup] = field(compare=False)

    @functools.cached_property
    def is_ours(self) -> bool:
        """Whether the rule runs no code of a user's."""
        return self.rule.is_ours(self.templates)

    @property
    def is_our_class(self) -> bool:
        """Whether it is also the rule of a built-in class, wrapped as that class wraps it."""
        is_our_wrap = str(getattr(self.rule.wrap, "__module__", "")).startswith("optimcore.")
        return self.rule.state_keys is not None and is_our_wrap and self.is_ours

    def ignores_zeros(self, group: int) -> bool:
        """Whether a subgroup's rule is known to change nothing where the gradient is 0."""
        names, keys = self.rule.lazy_unless, self.keys[group]
        return names is not None and all(name in keys and keys[name][1] for name in names)

    def build(self, group: int, dynamic_args: Sequence[Any]) -> GradientTransformation:
        """Return a subgroup's transformation. The dynamic arguments may be tracers."""
        return self.rule.build(self.arguments(group, dynamic_args))

    def arguments(self, group: int, dynamic_args: Sequence[Any]) -> dict[str, Any]:
        """Return all of a subgroup's arguments."""
        return {name: self._filled(x, dynamic_args) for name, x in self.templates[group].items()}

    def check_arrays(self, params: list[Array]) -> None:
        """Refuse dynamic arrays where a class would line them up with real and imaginary parts."""
        is_class = self.rule.state_keys is not None
        if self.arrays and is_class and any(map(is_complex, leaves(params))):
            held = leaves(self.templates)
            if names := [x.key[1] for x in held if type(x) is DynamicArray]:
                raise TypeError(
                    f"{names[0]} is an array, which {self.rule.name} cannot apply to complex "
                    "parameters; use Optimizer with a function, such as optimcore.adam"
                )

    def array(self, template: DynamicArray) -> Array:
        """Return the array that `template` stands for."""
        return self.arrays[template.key]

    def _filled(self, template: Any, numbers: Sequence[Any]) -> Any:
        kind = type(template)
        if kind is tuple:
            return tuple(self._filled(item, numbers) for item in template)
        if kind is Scaled:
            return self._filled(template.rate, numbers) * self._filled(template.scale, numbers)
        if kind is DynamicArray:
            return self.array(template)
        return numbers[template.position] if kind is Dynamic else template
