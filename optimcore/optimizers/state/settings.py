"""What a saved state says of the rule, its arguments and the options, and what a load takes of it.

An argument that is a plain value is stored, and comes from the file. Any other is described, and
must match. Schedules and options are the constructor's, unless they were assigned during the run.
Overrides are the constructor's, and must match if the saved run had any.
"""

import dataclasses
import functools
import inspect
import math
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import optree

from optimcore.arrays.memory import HOST, Place, read_only, to_numpy
from optimcore.arrays.namespace import Array, dtype_name, is_array, numpy_dtype
from optimcore.arrays.validation import has_axes
from optimcore.arrays.wording import missing_and_extra, shortened
from optimcore.optimizers import upgrade
from optimcore.optimizers.hyperparameters import Hyperparameters
from optimcore.optimizers.options import LOCAL, Options, checked_local, is_local
from optimcore.optimizers.overrides import Subgroup, merged
from optimcore.optimizers.rule import is_real
from optimcore.optimizers.step.stepper import Stepper
from optimcore.params.parameters import Parameters
from optimcore.transforms import recipes

_NOT_PLAIN = object()
_LARGEST_PLAIN_ARRAY = 2**16  # Settings are JSON. A larger array is only described.
_A_MASK = "a mask that selects"
_A_SCHEDULE = "a schedule"
_OF_THE_PROCESS = ("comm", "shard", "fused", "record_norms")
_IMPLIED_BY_FORMAT_1 = {"MuonAdamW": {"min_side": 0}}
_PARTS = {"factories": str | None, "flags": Mapping, "options": Mapping, "groups": list}
_GROUP_PARTS = {"assigned": list, "keywords": list, "described": Mapping}


def param_groups(hyperparameters: Hyperparameters) -> list[dict[str, Any]]:
    """Return each group's plain arguments, and its labels that are numbers, and its options."""
    return [
        _plain_items(_arguments(hyperparameters, group))
        | _array_items(hyperparameters, group)
        | _numeric_items(labels)
        | hyperparameters.options_of(group)
        for group, labels in enumerate(hyperparameters.labels)
    ]


def describe(stepper: Stepper, arrays: list[Array]) -> dict[str, Any]:
    """Return the part `settings` of a saved state."""
    hyperparameters = stepper.hyperparameters
    options = sorted(stepper.assigned_options.difference(_OF_THE_PROCESS))
    groups = [
        {
            "assigned": sorted(assigned),
            "keywords": _keywords(hyperparameters, group),
            "described": _descriptions(hyperparameters, group, stepper.parameters, arrays),
        }
        for group, assigned in enumerate(hyperparameters.assigned)
    ]
    overrides = _overridden(hyperparameters, stepper.parameters, arrays)
    return _identity(hyperparameters) | {
        "options": {name: _plain(getattr(stepper.options, name)) for name in options},
        "groups": groups,
        **({"overrides": overrides} if overrides else {}),
    }


def is_well_formed(settings: Any, groups: int) -> bool:
    """Whether `settings` has the outline of what `describe` returns."""

    def has(value: Any, parts: dict[str, Any]) -> bool:
        return isinstance(value, Mapping) and all(
            name in value and isinstance(value[name], kind) for name, kind in parts.items()
        )

    assignable = {field.name for field in dataclasses.fields(Options)}.difference(_OF_THE_PROCESS)
    return (
        has(settings, _PARTS)
        and isinstance(settings.get("overrides", {}), Mapping)
        and assignable.issuperset(settings["options"])
        and len(settings["groups"]) == groups
        and all(has(group, _GROUP_PARTS) for group in settings["groups"])
    )


def loaded(stepper: Stepper, saved: Mapping[str, Any]) -> tuple[Hyperparameters, Options]:
    """Return the hyperparameters and options to go on with. Format 1 has no `settings`."""
    current, settings = stepper.hyperparameters, saved.get("settings")
    result = current.copy()
    changes: dict[int, dict[str, Any]] = {}
    marks = []
    for group, values in enumerate(saved["param_groups"]):
        ours, changes[group] = _arguments(current, group), {}
        assigned = {name for name in ours if settings and name in _of(settings, group, "assigned")}
        marks.append(current.assigned[group] | assigned)
        for key in LOCAL:  # The saved run may have set one, or removed it.
            if settings and key not in ours and key in _of(settings, group, "assigned"):
                labels = {k: x for k, x in result.labels[group].items() if k != key}
                own = {key: checked_local(key, values[key])} if key in values else {}
                result.set_labels(group, labels | own)
                marks[group].add(key)
        implied = {} if settings else _IMPLIED_BY_FORMAT_1.get(current.rule.name, {})
        for key, value in {**implied, **values}.items():
            name = current.rule.rate if key == "lr" and key not in ours else key
            if name not in ours:
                if not is_local(key, value):
                    result.set_labels(group, result.labels[group] | _numeric_items({key: value}))
            elif name in assigned or not current.rule.is_schedule(name, ours[name]):
                if name not in assigned:
                    marks[group].discard(name)
                if repr(value) != repr(_plain(ours[name], with_arrays=True)):
                    place = next((x.place for x in stepper.state.specs if x), HOST)
                    changes[group][name] = _from_plain(value, place)
    result.assign(changes, saved["optimizer"]["steps"])
    result.follow_overrides(saved["optimizer"]["steps"])
    result.assigned = marks
    return result, dataclasses.replace(stepper.options, **settings["options"] if settings else {})


def differences(
    settings: Mapping[str, Any], ours: Hyperparameters, stepper: Stepper, arrays: list[Array]
) -> Iterator[str]:
    """Yield what is still unlike the saved run, in hyperparameters that `loaded` returned."""
    identity = _identity(ours)
    theirs, own = settings["factories"], identity["factories"]
    if theirs and own and theirs != own:
        yield f"it is for the rule {shortened(theirs)}, and this optimizer's is {shortened(own)}"
        return
    for name, flag in identity["flags"].items():
        if type(other := settings["flags"].get(name)) is type(flag) and other != flag:
            yield f"its rule has {name}={other!r}, and this optimizer's has {flag!r}"
    if overridden := settings.get("overrides"):
        here = _overridden(ours, stepper.parameters, arrays)
        for name in stepper.parameters.names:
            was, has = (x.get(name, "no override") for x in (overridden, here))
            if was != has:
                yield f"parameter {name!r} had {was}, and has {has}"
    for group in range(len(ours.given)):
        if (keywords := _of(settings, group, "keywords")) != (own := _keywords(ours, group)):
            yield f"group {group} had the further arguments {keywords}, and has {own}"
        arguments = _arguments(ours, group)
        described = _descriptions(ours, group, stepper.parameters, arrays)
        for name, before in _of(settings, group, "described").items():
            if before is None or name not in arguments:
                continue
            now = described.get(name, repr(arguments[name])) or ""
            if name in _of(settings, group, "assigned"):
                # A function cannot be told from the constructor's, unless its recipe says all.
                is_same = now == before and (
                    not callable(arguments[name]) or ("(" in now and "<" not in now)
                )
                is_given = name in stepper.hyperparameters.assigned[group] and name in described
                if not (is_same or (is_given and callable(arguments[name]))):
                    yield (
                        f"{name} of group {group} was assigned {shortened(before)} during the run, "
                        f"and is the constructor's ({shortened(now)}) here, so assign it again "
                        "before loading"
                    )
            elif now and now != before:
                yield f"{name} of group {group} {_change(before, now)}"


def _change(before: str, now: str) -> str:
    """Say how a description changed. Of two long masks, name only what differs."""
    if before.startswith(_A_MASK) and now.startswith(_A_MASK) and len(before + now) > 200:
        names = (re.findall(r"'([^']*)'", mask) for mask in (before, now))
        if changed := missing_and_extra(*names):
            return f"selects other parameters: this optimizer's {changed}"
    return f"was {shortened(before)}, and is {shortened(now)}"


def _overridden(
    hyperparameters: Hyperparameters, parameters: Parameters, arrays: list[Array]
) -> dict[str, str]:
    """Describe, by name, what the overrides set for each parameter that they match."""
    overrides = hyperparameters.overrides

    @functools.cache
    def text(subgroup: Subgroup) -> str:
        current, parts = merged(overrides.current, subgroup), []
        for name, value in sorted(merged(overrides.given, subgroup).items()):
            if _is_mask(name, value):
                value = _selection(value, subgroup.group, parameters, arrays)
            else:
                is_schedule = callable(value) and not callable(current[name])
                value = _A_SCHEDULE if is_schedule else _description(value)
            parts.append(f"{name}={value}")
        return f"{', '.join(parts)} ({subgroup.label})"

    return {name: text(x) for name, x in overrides.of_name.items() if merged(overrides.given, x)}


def _of(settings: Mapping[str, Any], group: int, part: str) -> Any:
    found = settings["groups"][group][part]
    if part == "described":  # A schedule that was not assigned is the constructor's to choose.
        assigned = _of(settings, group, "assigned")
        return {k: x for k, x in found.items() if x != _A_SCHEDULE or k in assigned}
    return found


def _arguments(hyperparameters: Hyperparameters, group: int) -> dict[str, Any]:
    """Defaults count too, since the optimizer that loads them may have been given others."""
    rule = hyperparameters.rule
    return {name: rule.default(name) for name in rule.arguments} | hyperparameters.given[group]


def _keywords(hyperparameters: Hyperparameters, group: int) -> list[str]:
    return sorted(hyperparameters.given[group].keys() - hyperparameters.rule.arguments.keys())


def _plain(value: Any, with_arrays: bool = False) -> Any:
    if with_arrays and has_axes(value) and 0 < math.prod(value.shape) <= _LARGEST_PLAIN_ARRAY:
        return {"array": to_numpy(value).tolist(), "dtype": dtype_name(value.dtype)}
    if is_real(value) or isinstance(value, np.bool_):
        return value.item() if hasattr(value, "item") else value
    if value is None or type(value) in (bool, str):
        return value
    if type(value) in (tuple, list):
        items = type(value)(_plain(item, with_arrays) for item in value)
        return _NOT_PLAIN if any(item is _NOT_PLAIN for item in items) else items
    is_scalar_type = isinstance(value, type) and (
        issubclass(value, np.generic) or isinstance(getattr(value, "dtype", None), np.dtype)
    )
    if is_scalar_type or isinstance(value, np.dtype) or type(value).__name__ == "dtype":
        return {"dtype": dtype_name(np.dtype(value) if is_scalar_type else value)}
    return _NOT_PLAIN


def _from_plain(value: Any, place: Place) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_from_plain(item, place) for item in value)
    if isinstance(value, Mapping) and set(value) == {"array", "dtype"}:
        return place.copy(np.array(value["array"], value["dtype"]))
    is_dtype = isinstance(value, Mapping) and list(value) == ["dtype"]
    return numpy_dtype(value["dtype"]) if is_dtype else value


def _plain_items(arguments: dict[str, Any]) -> dict[str, Any]:
    """A list of flags is a mask, which is compared by name, as the order may have changed."""
    items = ((k, _plain(x)) for k, x in arguments.items() if not _is_mask(k, x))
    return {name: value for name, value in items if value is not _NOT_PLAIN}


def _array_items(hyperparameters: Hyperparameters, group: int) -> dict[str, Any]:
    """Return the arguments that hold arrays in the place of floats. They are also described."""
    items = (
        (name, _plain(value, with_arrays=True))
        for name, value in hyperparameters.given[group].items()
        for parts in [value if type(value) is tuple else [value]]
        if any(hyperparameters.rule.is_dynamic_array(name, part) for part in parts)
    )
    return {name: value for name, value in items if value is not _NOT_PLAIN}


def _numeric_items(labels: Mapping[Any, Any]) -> dict[str, Any]:
    return {
        name: _plain(value)
        for name, value in labels.items()
        if isinstance(name, str)
        and all(map(is_real, value if type(value) in (tuple, list) else [value]))
    }


def _is_mask(name: str, value: Any) -> bool:
    if "mask" not in name or value is None:
        return False
    return callable(value) or all(isinstance(x, bool | np.bool_) for x in optree.tree_leaves(value))


def _descriptions(
    hyperparameters: Hyperparameters, group: int, parameters: Parameters, arrays: list[Array]
) -> dict[str, str | None]:
    arguments = _arguments(hyperparameters, group)
    found: dict[str, str | None] = {}
    for name in sorted(arguments.keys() - _plain_items(arguments).keys()):
        value = arguments[name]
        if hyperparameters.rule.is_schedule(name, value):
            is_told = name in hyperparameters.assigned[group] and recipes.recipe_of(value)
            found[name] = re.sub(r" at 0x\w+", "", repr(value)) if is_told else _A_SCHEDULE
        elif _is_mask(name, value):
            found[name] = _selection(value, group, parameters, arrays)
        else:
            found[name] = _description(value)
    return found


def _selection(mask: Any, group: int, parameters: Parameters, arrays: list[Array]) -> str | None:
    names = parameters.as_trees(parameters.names)[group]
    try:
        if callable(mask):
            mask = mask(parameters.as_trees(list(map(read_only, arrays)))[group])
        flags = optree.broadcast_prefix(mask, names)
        pairs = zip(optree.tree_leaves(names), flags, strict=True)
        return f"{_A_MASK} {sorted(name for name, flag in pairs if flag)}"
    except Exception:  # A user's rule may mean something else by a mask.
        return None


def _description(value: Any) -> str | None:
    """Return text that is the same in every process, or `None` if nothing is known."""
    if hasattr(value, "init") and hasattr(value, "update"):
        return None if upgrade.is_expired(value) else recipes.factory_names(value)
    if is_array(value) and "key" not in str(value.dtype):  # JAX hides the bits of its keys.
        checksum = 0 if value.dtype == object else zlib.crc32(to_numpy(value).tobytes())
        return f"an array of shape {tuple(value.shape)} with the checksum {checksum:08x}"
    if (plain := _plain(value)) is not _NOT_PLAIN:
        return repr(plain)
    if isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        parts = {str(key): _description(item) for key, item in items}
        text = ", ".join(f"{key}: {parts[key]}" for key in sorted(parts))
        return None if None in parts.values() else f"{{{text}}}"
    return "a function" if callable(value) else f"a {type(value).__name__}"


def _identity(hyperparameters: Hyperparameters) -> dict[str, Any]:
    """Say which rule it is, where its name does not: a ready one, or that of a user's function."""
    rule = hyperparameters.rule
    if rule.is_ready and not upgrade.is_expired(rule.source):
        return {"factories": recipes.factory_names(rule.source), "flags": _flags(rule.source, "")}
    if rule.is_ready or rule.state_keys is not None or recipes.public_name(rule.source):
        return {"factories": None, "flags": {}}
    built = rule.source(**hyperparameters.current[0])
    return {"factories": recipes.factory_names(built), "flags": {}}


def _bound(recipe: recipes.Recipe) -> dict[str, Any]:
    factory = recipe.factory
    if isinstance(factory, recipes.Recipe):  # That of `inject_hyperparams`.
        factory = next(iter(_bound(factory).values()))
    bound = inspect.signature(factory).bind_partial(*recipe.args, **recipe.kwargs)
    bound.apply_defaults()
    return bound.arguments


def _flags(value: Any, path: str) -> dict[str, Any]:
    """Return the bools and strings that the factories within `value` were given, by path."""
    found: dict[str, Any] = {}
    items: Any = ()
    if (recipe := recipes.recipe_of(value)) and hasattr(value, "update"):
        path += getattr(recipe.factory, "__name__", "")
        items = [(k, x) for k, x in _bound(recipe).items() if "mask" not in k]
        found = {f"{path}.{name}": x for name, x in items if type(x) in (bool, str)}
    elif isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        path = path.removesuffix(".")
    for key, item in items:
        found |= _flags(item, f"{path}.{key}.")
    return found
