"""The state and hyperparameters as plain dicts, and the checks on loading them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from optimcore.fusion.graph import LARGEST_EXACT_INTEGER
from optimcore.memory import is_writable
from optimcore.namespace import Array, is_array
from optimcore.optimizers import checks
from optimcore.optimizers.hyperparameters import Hyperparameters
from optimcore.optimizers.rule import is_real
from optimcore.optimizers.state import NO_NORM, Address, own_copy
from optimcore.optimizers.stepper import Stepper

_PARTS = {"rule": str, "optimizer": Mapping, "state": Mapping, "shared": list, "param_groups": list}
_MOST_LISTED = 8


def state_dict(stepper: Stepper, keep: Callable[[Any], Any] = own_copy) -> dict[str, Any]:
    """Return the state by name, with `keep` applied to each leaf."""
    state, hyperparameters = stepper.current_state(), stepper.hyperparameters
    own: dict[str, Any] = {name: {} for name in stepper.parameters.names}
    shared: list[dict[str, Any]] = [{} for _ in hyperparameters.given]
    optimizer: dict[str, Any] = {}
    for (parameter, group, key), leaf in zip(state.addresses, state.leaves(), strict=True):
        part = own[parameter] if parameter is not None else optimizer
        (part if group is None else shared[group])[key] = keep(leaf)
    return {
        "rule": hyperparameters.rule.name,
        "optimizer": optimizer,
        "state": own,
        "shared": shared,
        "param_groups": [_numeric(given) for given in hyperparameters.given],
    }


def _numeric(values: Mapping[str, Any]) -> dict[str, Any]:
    def is_numeric(value: Any) -> bool:
        return all(map(is_real, value)) if isinstance(value, tuple | list) else is_real(value)

    return {name: value for name, value in values.items() if is_numeric(value)}


class Stored(NamedTuple):
    """An array that is read only when it is needed, so that a load holds one at a time."""

    shape: tuple[int, ...]
    dtype: Any
    read: Callable[[], Array]


def prepare_load(
    stepper: Stepper, saved: Any, arrays: list[Array] | None = None
) -> Callable[[], None]:
    """Check all of `saved`, and return the function that writes it over the state.

    `arrays` are what the parameters will hold by then, if that is not what they hold now.
    """
    if not isinstance(saved, Mapping) or not all(
        isinstance(saved.get(part), kind) for part, kind in _PARTS.items()
    ):
        raise ValueError(f"expected a dict from state_dict(), with the keys {list(_PARTS)}")
    refuse(_differences_in_outline(stepper, saved))
    values = {Address(None, None, key): value for key, value in saved["optimizer"].items()}
    for group, shared in enumerate(saved["shared"]):
        values |= {Address(None, group, key): value for key, value in shared.items()}
    for name, own in saved["state"].items():
        values |= {Address(name, None, key): value for key, value in own.items()}
    for key in ("steps", "pending"):
        count = values.get(Address(None, None, key))
        if type(count) is not int or not 0 <= count <= LARGEST_EXACT_INTEGER:
            raise ValueError(f"the saved count {key!r} must be a whole number, not {count!r}")
    steps, pending = saved["optimizer"]["steps"], saved["optimizer"]["pending"]
    if pending >= stepper.options.update_every:
        refuse([f"it holds {pending} micro-batches, which update_every is too small for"])

    hyperparameters = _with_saved_values(stepper.hyperparameters, saved["param_groups"], steps)
    if arrays is None and hyperparameters.templates is stepper.hyperparameters.templates:
        state, arrays = stepper.inspect(stepper.parameters.data())
    else:
        arrays = arrays or checks.checked_parameters(stepper.parameters, stepper.parameters.data())
        state = stepper.state_for(arrays, hyperparameters, stepper.state)
    # The last norm is a report, which optimizers with other options need not agree on.
    norm = Address(None, None, "grad_norm")
    ours = dict(zip(state.addresses, state.leaves(), strict=True))
    if norm in ours:
        values.setdefault(norm, NO_NORM)
    else:
        values.pop(norm, None)
    refuse(_differences_in_state(ours, values))

    def commit() -> None:
        loaded = state.holding([_overwritten(leaf, values[key]) for key, leaf in ours.items()])
        vars(stepper.hyperparameters).update(vars(hyperparameters))
        stepper.adopt(loaded, arrays)

    return commit


def _overwritten(leaf: Any, value: Any) -> Any:
    new = own_copy(value.read() if isinstance(value, Stored) else value, like=leaf)
    if not is_writable(leaf):
        return new
    leaf[...] = new
    return leaf


def _with_saved_values(current: Hyperparameters, groups: list[Any], steps: int) -> Hyperparameters:
    loaded = current.copy()
    rule = current.rule
    changes = {
        group: {
            name: value
            for name, value in _numeric(saved).items()
            if current.argument_for(name) and not rule.is_schedule(name, current.value(group, name))
        }
        for group, saved in enumerate(groups)
    }
    loaded.assign(changes, steps)
    return loaded


def _differences_in_outline(stepper: Stepper, saved: Mapping[str, Any]) -> list[str]:
    found = []
    rule, groups = stepper.hyperparameters.rule.name, len(stepper.hyperparameters.given)
    if saved["rule"] != rule:
        found.append(f"it is for the rule {saved['rule']}, and this optimizer's is {rule}")
    if {len(saved["shared"]), len(saved["param_groups"])} != {groups}:
        found.append(f"it has {len(saved['param_groups'])} groups, and this optimizer has {groups}")
    names = dict.fromkeys(stepper.parameters.names)
    found += [f"parameter {name!r} is missing" for name in names if name not in saved["state"]]
    found += [f"parameter {name!r} is extra" for name in saved["state"] if name not in names]
    parts = (*saved["state"].values(), *saved["shared"], *saved["param_groups"])
    if not all(isinstance(part, Mapping) for part in parts):
        found.append("its entries for parameters and groups are not all dicts")
    return found


def _differences_in_state(ours: dict[Address, Any], saved: dict[Address, Any]) -> list[str]:
    found = [f"{_describe(address)} is extra" for address in saved if address not in ours]
    for address, leaf in ours.items():
        if address not in saved:
            found.append(f"{_describe(address)} is missing")
        elif (theirs := form_of(saved[address])) != (expected := form_of(leaf)):
            found.append(f"{_describe(address)} has {theirs}, and must have {expected}")
    return found


def form_of(leaf: Any) -> str:
    """Describe what two leaves must have in common, for one to be loaded into the other."""
    if not is_array(leaf) and not isinstance(leaf, int | float | Stored):
        return f"type {type(leaf).__name__}"
    dtype = str(getattr(leaf, "dtype", "float"))
    is_real_valued = any(kind in dtype for kind in ("float", "int", "bool"))
    kind = "" if is_real_valued else " of complex numbers" if "complex" in dtype else f" of {dtype}"
    return f"shape {tuple(getattr(leaf, 'shape', ()))}{kind}"


def _describe(address: Address) -> str:
    if address.parameter is not None:
        return f"{address.key!r} of parameter {address.parameter!r}"
    return repr(address.key) + ("" if address.group is None else f" of group {address.group}")


def refuse(differences: list[str]) -> None:
    """Raise, if there are any differences."""
    if differences:
        more = len(differences) - _MOST_LISTED
        listed = "; ".join(differences[:_MOST_LISTED]) + (f"; and {more} more" if more > 0 else "")
        raise ValueError(f"the saved state does not fit this optimizer: {listed}")
