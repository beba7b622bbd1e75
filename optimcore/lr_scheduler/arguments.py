"""The arguments that a scheduler was made with, which a checkpoint must agree on."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from optimcore.lr_scheduler import saving

_ATTRIBUTES = {"base_lr": "_lows", "scale_fn": "_scale_fn", "milestones": "_milestones"}
_ATTRIBUTES |= {x: f"{x}s" for x in ("lr_lambda", "min_lr", "max_lr", "base_momentum")}
_ATTRIBUTES |= {"max_momentum": "max_momentums"}
"""Where arguments are kept that have no attribute of their own name."""


def of(scheduler: Any) -> dict[str, Any]:
    """Return the arguments as the scheduler holds them now, as JSON values."""
    attributes = vars(scheduler)
    found = {}
    for constructor in (vars(kind).get("__init__") for kind in type(scheduler).__mro__[:-1]):
        for name in inspect.signature(constructor).parameters if constructor else ():
            key = name if name in attributes else _ATTRIBUTES.get(name)
            if key in attributes and name not in ("optimizer", "last_epoch", "schedulers"):
                try:
                    found[name] = _value(name, saving.to_json(name, attributes[key]))
                except (TypeError, AttributeError):
                    continue  # A subclass with its own `state_dict` may hold anything.
    return found


def differences(scheduler: Any, entry: Mapping[str, Any]) -> Iterator[str]:
    """Yield each argument that is neither what the saved scheduler was made with, nor ended on."""
    state, first, now = entry.get("state"), entry.get("arguments"), of(scheduler)
    if not isinstance(state, Mapping):
        return
    is_ours = type(scheduler).__module__.startswith("optimcore.")
    for name, ours in (scheduler._made_with or now).items():
        key = name if name in state else _ATTRIBUTES.get(name, name)
        last = _value(name, state.get(key, ours))
        if isinstance(first, Mapping):
            made_with = first.get(name, ours)
        else:  # Format 1 cannot tell an argument from what a subclass or a function has changed.
            made_with = last if is_ours and name not in ("lr_lambda", "scale_fn") else ours
        if ours not in (made_with, last) and now.get(name) != last:
            yield (
                f"its {type(scheduler).__name__} has {name}={made_with!r}, and this one has "
                f"{ours!r}. To extend or change a run, make the scheduler as it was, load, and "
                f"then {_way_to_change(scheduler, name, ours)}"
            )


def _value(name: str, value: Any) -> Any:
    """One value for all groups stays the same argument when a group is added."""
    is_per_group = name in _ATTRIBUTES and name != "milestones" and isinstance(value, list)
    return value[0] if is_per_group and value and value.count(value[0]) == len(value) else value


def _way_to_change(scheduler: Any, name: str, value: Any) -> str:
    if name not in vars(scheduler):
        return "make a new one in its place"
    way = f"set scheduler.{name} = {value!r}"
    if "metrics" in inspect.signature(scheduler.step).parameters:
        return way
    return f"{way}; scheduler.step(scheduler.last_epoch) moves the rate to the new curve"
