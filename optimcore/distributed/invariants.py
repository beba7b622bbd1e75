"""What must be the same on every rank, as values that print alike in every process."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from optimcore import tree
from optimcore.arrays.memory import to_numpy
from optimcore.arrays.namespace import dtype_name, is_array
from optimcore.optimizers.hyperparameters import Hyperparameters
from optimcore.optimizers.options import Options
from optimcore.optimizers.rule import is_real
from optimcore.optimizers.state.flat import FlatState
from optimcore.params.checks import Spec
from optimcore.transforms.recipes import Recipe, owner_of, recipe_of


def of_parameters(names: list[str], specs: list[Any]) -> dict[str, Any]:
    """Return the order, shapes and dtypes of parameters."""
    forms = {f"parameter {name!r}": _form(spec) for name, spec in zip(names, specs, strict=True)}
    return {**forms, "the order of the parameters": names}


def of_options(hyperparameters: Hyperparameters, options: Options) -> dict[str, Any]:
    """Return the options, with those that groups and overrides set."""
    groups = map(hyperparameters.options_of, range(len(hyperparameters.given)))
    columns = {"group": groups, "override": hyperparameters.overrides.options}
    return {name: _plain(value) for name, value in options.but_comm().items()} | {
        f"the options of {kind} {i}": sorted(own.items())
        for kind, column in columns.items()
        for i, own in enumerate(column)
    }


def of_rule(hyperparameters: Hyperparameters, options: Options) -> dict[str, Any]:
    """Return all about a rule that seldom changes."""
    rule = hyperparameters.rule
    invariants = of_options(hyperparameters, options)
    invariants["the rule"] = rule.name
    if rule.is_ready:
        invariants["the checksum of the rule's arguments"] = zlib.crc32(
            ascii(_plain(rule.source)).encode()
        )
    for name, subgroup in hyperparameters.overrides.of_name.items():
        invariants[f"the overrides that match {name!r}"] = subgroup.matched
    for owner, values in _arguments(hyperparameters):
        static = {name: value for name, value in values.items() if not _is_dynamic(value)}
        invariants |= {f"{name} of {owner}": _plain(value) for name, value in static.items()}
    return invariants


def of_dynamic_args(hyperparameters: Hyperparameters) -> dict[str, Any]:
    """Return the numbers that may change at any step."""
    arrays = hyperparameters.arrays
    return {
        f"{name} of {owner}": value
        for owner, values in _arguments(hyperparameters)
        for name, value in values.items()
        if _is_dynamic(value)
    } | {f"the array for {key[1]} {key[::2]}": _plain(x) for key, x in arrays.items()}


def _arguments(hyperparameters: Hyperparameters) -> list[tuple[str, dict[str, Any]]]:
    columns = {"group": hyperparameters.current, "override": hyperparameters.overrides.current}
    return [(f"{kind} {i}", x) for kind, column in columns.items() for i, x in enumerate(column)]


def of_start(state: FlatState, arrays: list[Any]) -> dict[str, Any]:
    """Return what a first update starts from, since the ranks may each have loaded weights."""
    names = (f"parameter {name!r}, at the first step," for name in state.parameters.names)
    shared = zip(state.addresses, state.leaves(), strict=True)
    return dict(zip(names, map(_plain, arrays), strict=True)) | {
        f"the rule's {address.key!r} in group {address.group}": _checksum(leaf)
        for address, leaf in shared
        if address.group is not None
    }


def of_result(result: Any) -> dict[str, Any]:
    """Return what a schedule, or another function that the rule calls, must give on every rank."""
    return {"the call": "step", "the value of a schedule in the rule": _plain(result)}


def _checksum(leaf: Any) -> str:
    """A random key may be a secret, which must not appear in a message."""
    return f"of checksum {zlib.crc32(ascii(_plain(leaf)).encode()) % 2**16}"


def of_keywords(extra: dict[str, Any]) -> dict[str, Any]:
    """The loss is averaged. Any other keyword must be the same, or the ranks would drift apart."""
    if "value" in extra and not is_real(value := extra["value"]):
        found = f"an array of shape {value.shape}" if is_array(value) else repr(value)
        raise TypeError(f"value must be one real number, to be averaged over ranks, not {found}")
    if any(map(callable, tree.leaves(extra))):
        raise TypeError(
            "with comm, extra cannot hold a function: each rank would evaluate its own, and they "
            "would drift apart"
        )
    return {f"the keyword {k!r}": "given" if k == "value" else _plain(v) for k, v in extra.items()}


def _is_dynamic(value: Any) -> bool:
    return type(value) is float or (type(value) is tuple and all(map(_is_dynamic, value)))


def _form(spec: Spec) -> str:
    return f"{spec.place.library} {dtype_name(spec.dtype)} of shape {spec.shape}"


def _plain(value: Any) -> Any:
    """Describe a value. Of our transformations and schedules that includes their arguments."""
    if value is None or isinstance(value, bool | int | float | str):
        return value.item() if isinstance(value, np.generic) else value
    if is_array(value):
        array = np.ascontiguousarray(to_numpy(value))
        return array.item() if array.size == 1 else f"an array (crc {zlib.crc32(array.tobytes())})"
    if recipe := value if type(value) is Recipe else recipe_of(value) or owner_of(value):
        return _plain([recipe.factory, recipe.args, recipe.kwargs])
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return [(repr(key), _plain(value[key])) for key in sorted(value, key=repr)]
    # Only the name, since a user's function may well have captured its rank.
    return getattr(value, "__qualname__", type(value).__name__)
