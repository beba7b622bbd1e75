"""The arguments of a rule that a trace depends on, as `static_argnums` are for `jax.jit`."""

import functools
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from optimcore.optimizers.overrides import Subgroup
from optimcore.optimizers.rule import Rule
from optimcore.transforms.base import GradientTransformation
from optimcore.tree import Tree

_IMMUTABLE = (int, float, str, bytes, type, types.NoneType, types.FunctionType, np.dtype)


@dataclass(frozen=True)
class Dynamic:
    """Stands, in a template, for the dynamic argument at this position."""

    position: int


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
    if isinstance(template, (Dynamic, *_IMMUTABLE)):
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
    """

    rule: Rule
    dynamic_count: int
    keys: list[dict[str, Any]]
    templates: list[dict[str, Any]] = field(compare=False)
    subgroups: Sequence[Subgroup]
    splits: Mapping[int, Tree] = field(compare=False)

    @functools.cached_property
    def is_ours(self) -> bool:
        """Whether the rule runs no code of a user's."""
        return self.rule.is_ours(self.templates)

    @property
    def is_our_class(self) -> bool:
        """Whether it is also the rule of a built-in class, wrapped as that class wraps it."""
        is_our_wrap = str(getattr(self.rule.wrap, "__module__", "")).startswith("optimcore.")
        return self.rule.state_keys is not None and is_our_wrap and self.is_ours

    def build(self, group: int, dynamic_args: Sequence[Any]) -> GradientTransformation:
        """Return a subgroup's transformation. The dynamic arguments may be tracers."""
        return self.rule.build(self.arguments(group, dynamic_args))

    def arguments(self, group: int, dynamic_args: Sequence[Any]) -> dict[str, Any]:
        """Return all of a subgroup's arguments."""
        return {name: _filled(x, dynamic_args) for name, x in self.templates[group].items()}


def _filled(template: Any, dynamic_args: Sequence[Any]) -> Any:
    if type(template) is tuple:
        return tuple(_filled(item, dynamic_args) for item in template)
    if type(template) is Scaled:
        return _filled(template.rate, dynamic_args) * _filled(template.scale, dynamic_args)
    return dynamic_args[template.position] if type(template) is Dynamic else template
