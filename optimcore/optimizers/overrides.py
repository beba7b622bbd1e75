"""The option `overrides`: which parameters its keys select, and the subgroups that they form.

The parameters of a group that match the same keys are a subgroup. Each subgroup runs its own rule,
as a group does, on the group's tree with `None` in place of the other parameters.
"""

import dataclasses
import fnmatch
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from optimcore.arrays.memory import read_only
from optimcore.optimizers import options
from optimcore.optimizers.rule import Rule
from optimcore.optimizers.spelling import synonym, unknown_argument
from optimcore.params import checks
from optimcore.params.parameters import Parameters
from optimcore.tree import Tree

LR_SCALE = "lr_scale"


class Subgroup(NamedTuple):
    """The parameters of a group that match the overrides at these positions, and no others."""

    group: int
    matched: tuple[int, ...] = ()

    @property
    def label(self) -> str:
        """Its name within the group's state."""
        return f"overrides {'+'.join(map(str, self.matched))}" if self.matched else "others"


@dataclasses.dataclass(frozen=True)
class Overrides:
    """The entries of the option, in order.

    Attributes:
        keys: The globs and functions.
        given: For each key, its arguments as they were set, schedules included.
        current: For each key, its arguments with each schedule replaced by its value.
        options: For each key, the options that it sets.
        of_name: Each parameter's subgroup.
        subgroups: The distinct ones, in order.
        splits: For each group that has several, its tree with each parameter's label.
    """

    keys: tuple[Any, ...] = ()
    given: tuple[dict[str, Any], ...] = ()
    current: tuple[dict[str, Any], ...] = ()
    options: tuple[dict[str, Any], ...] = ()
    of_name: Mapping[str, Subgroup] = dataclasses.field(default_factory=dict)
    subgroups: tuple[Subgroup, ...] = ()
    splits: Mapping[int, Tree] = dataclasses.field(default_factory=dict)

    def schedules(self) -> list[tuple[int, str, Any]]:
        """Return each schedule, after its override's position and its argument's name."""
        return [
            (position, name, value)
            for position, given in enumerate(self.given)
            for name, value in given.items()
            if callable(value) and not callable(self.current[position][name])
        ]

    def matched(self, parameters: Parameters) -> "Overrides":
        """Return these overrides, with a subgroup for each parameter that had none."""
        of_name = dict(self.of_name)
        if not of_name.keys() >= set(parameters.names):
            arrays = checks.checked_parameters(parameters)
            for name, group, array in zip(
                parameters.names, parameters.group_of, arrays, strict=True
            ):
                if name not in of_name:
                    found = (i for i, key in enumerate(self.keys) if _selects(key, name, array))
                    of_name[name] = Subgroup(group, tuple(found))
        subgroups = tuple(sorted(set(of_name.values())))
        for position, key in enumerate(self.keys):
            if not any(position in subgroup.matched for subgroup in subgroups):
                names = ", ".join(map(repr, parameters.names[:4]))
                raise ValueError(
                    f"the key {shown(key)} of overrides matches no parameter; a glob must match a "
                    f"whole name, and the {len(parameters.names)} names begin with {names}"
                )
        groups = [subgroup.group for subgroup in subgroups]
        labels = parameters.as_trees([of_name[name].label for name in parameters.names])
        splits = {group: labels[group] for group in groups if groups.count(group) > 1}
        return dataclasses.replace(self, of_name=of_name, subgroups=subgroups, splits=splits)


def merged(values: Any, subgroup: Subgroup) -> dict[str, Any]:
    """Given a dict for each override, return the entries for a subgroup. The later wins."""
    return {name: x for position in subgroup.matched for name, x in values[position].items()}


def shown(key: Any) -> str:
    """Name a key in a message."""
    return repr(key) if isinstance(key, str) else getattr(key, "__name__", type(key).__name__)


def entries_of(option: Any, rule: Rule, keywords: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Check the option's form, and return each key's arguments by the rule's names for them."""
    example = "as in {'*.bias': {'weight_decay': 0}}"
    if not isinstance(option, Mapping):
        raise TypeError(f"overrides must be a dict, {example}, not {reprlib.repr(option)}")
    known = [*{**rule.arguments, **keywords}, *([LR_SCALE] if rule.rate else []), *options.LOCAL]
    entries: list[dict[str, Any]] = []
    for key, values in option.items():
        if not (isinstance(key, str) or callable(key)):
            raise TypeError(
                f"a key of overrides is a glob over names or a function of (name, array), {example}"
                f", not {reprlib.repr(key)}"
            )
        if not isinstance(values, Mapping):
            raise TypeError(
                f"overrides[{shown(key)}] must be a dict of hyperparameters, {example}, not "
                f"{reprlib.repr(values)}"
            )
        if rule.is_ready and not (values and set(values).issubset(options.LOCAL)):
            raise ValueError(
                "overrides cannot be applied, because the rule is a ready transformation; pass a "
                "function and its hyperparameters, as in "
                "Optimizer(params, optimcore.adam, {'learning_rate': 1e-3}, overrides=...)"
            )
        entries.append({})
        for word, value in values.items():
            name = rule.rate if word == "lr" and word not in known else word
            if name not in known:
                if word in options.NAMES or synonym(str(word), options.NAMES):
                    raise ValueError(
                        f"{word!r} holds for all parameters; pass it to the optimizer itself"
                    )
                raise unknown_argument(rule.name, str(word), known)
            if name in entries[-1]:
                raise TypeError(f"overrides[{shown(key)}] has both 'lr' and {name!r}; keep one")
            entries[-1][name] = value
    return entries


def _selects(key: Any, name: str, array: Any) -> bool:
    if isinstance(key, str):
        return name == key or fnmatch.fnmatchcase(name, key)
    if array is None:
        raise ValueError(
            f"parameter {name!r} has no data yet for the key {shown(key)} of overrides to look "
            "at; run the model once before making the optimizer, or use a glob"
        )
    return bool(key(name, read_only(array)))
