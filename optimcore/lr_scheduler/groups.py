"""How schedulers read and write an optimizer's groups."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from optimcore.arrays.validation import has_axes
from optimcore.optimizers.optimizer import Optimizer


def rates(optimizer: Optimizer) -> list[float]:
    """Return each group's learning rate, or say why no scheduler can set it."""
    if not isinstance(optimizer, Optimizer):
        kind = type(optimizer)
        raise TypeError(
            f"a scheduler needs an optimcore.Optimizer, not a {kind.__module__}.{kind.__name__}"
        )
    optimizer._hyperparameters.argument_for("lr")  # Raises if the rule shows no rate.
    found = [group["lr"] for group in optimizer.param_groups]
    for index, rate in enumerate(found):
        if callable(rate) or rate is None or has_axes(rate):
            kind = "None" if rate is None else "a schedule" if callable(rate) else "an array"
            raise ValueError(
                f"a scheduler needs a number as the learning rate, but that of group {index} is "
                f"{kind}; give the optimizer a number, or do without the scheduler"
            )
    return found


def first_rates(optimizer: Optimizer) -> list[float]:
    """Return each group's rate from before it met a scheduler."""
    return [group.get("initial_lr", group["lr"]) for group in optimizer.param_groups]


def set_rates(optimizer: Optimizer, values: Sequence[float]) -> None:
    """Give each group its learning rate."""
    groups = optimizer.param_groups
    if len(values) != len(groups):
        raise ValueError(
            f"the scheduler has rates for {len(values)} groups, and the optimizer has "
            f"{len(groups)}; get_lr must return one for each"
        )
    for group, value in zip(groups, values, strict=True):
        group["lr"] = value


def per_group(
    name: str, value: Any, optimizer: Optimizer, check: Callable[[str, Any], Any]
) -> list[Any]:
    """Return an argument that is given once, or once for each group, as a checked list."""
    count = len(rates(optimizer))
    if not isinstance(value, list | tuple):
        return [check(name, value)] * count
    if len(value) != count:
        raise ValueError(f"{name} must have one entry for each of {count} groups, not {len(value)}")
    return [check(f"{name}[{index}]", item) for index, item in enumerate(value)]


def resized(name: str, values: list[Any], count: int) -> list[Any]:
    """Return an argument for `count` groups. New ones get the value that the others share."""
    if len(values) < count and any(value != values[0] for value in values):
        raise ValueError(
            f"a group was added, and the scheduler's {name} differ among the others; append the "
            f"new group's to scheduler.{name}, or make the scheduler after adding groups"
        )
    return [*values[:count], *values[:1] * (count - len(values))]


def momentum_key(optimizer: Optimizer) -> str:
    """Return the rule's name for the decay of its first moment."""
    rule = optimizer._hyperparameters.rule
    for key in ("betas", "b1", "momentum"):
        if key in rule.arguments:
            if any(callable(group[key]) for group in optimizer.param_groups):
                raise ValueError(f"{key} is a schedule; make it a number, or cycle_momentum=False")
            return key
    raise ValueError(f"{rule.name} has no momentum, betas or b1; pass cycle_momentum=False")


def set_momenta(optimizer: Optimizer, values: Sequence[float]) -> None:
    """Give each group its momentum."""
    key = momentum_key(optimizer)
    for group, value in zip(optimizer.param_groups, values, strict=True):
        group[key] = (value, *group[key][1:]) if key == "betas" else value


def read(optimizer: Optimizer, keys: Sequence[str]) -> list[dict[str, Any]]:
    """Return what each group holds under these keys."""
    return [{key: group[key] for key in keys if key in group} for group in optimizer.param_groups]


def write(optimizer: Optimizer, keys: Sequence[str], saved: Sequence[Mapping[str, Any]]) -> None:
    """Put back what `read` returned."""
    for group, values in zip(optimizer.param_groups, saved, strict=True):
        for key in keys:
            if key in values:
                group[key] = values[key]
            elif key in group:
                del group[key]
