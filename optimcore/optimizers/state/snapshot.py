"""The state and hyperparameters as plain dicts, and the checks on loading them."""

import collections
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

from optimcore.arrays.memory import HOST, Place, is_writable, place_of
from optimcore.arrays.namespace import Array, is_array
from optimcore.fusion.trace.graph import LARGEST_EXACT_INTEGER
from optimcore.optimizers.hyperparameters import Hyperparameters
from optimcore.optimizers.rule import is_real
from optimcore.optimizers.state.flat import KEYS_OF_OPTIONS, NO_NORM, Address, FlatState, own_copy
from optimcore.optimizers.state.stored import Stored, part_of
from optimcore.optimizers.step.stepper import Stepper
from optimcore.params import checks, order

PARTS: dict[str, type] = {"rule": str, "optimizer": Mapping, "state": Mapping}
PARTS |= {"shared": list, "groups": list, "param_groups": list}

_MOST_LISTED = 8


def state_dict(
    stepper: Stepper, state: FlatState, keep: Callable[[Any], Any] = own_copy
) -> dict[str, Any]:
    """Return the state by name, with `keep` applied to each leaf."""
    hyperparameters = stepper.hyperparameters
    own: dict[str, Any] = {name: {} for name in stepper.parameters.names}
    shared: list[dict[str, Any]] = [{} for _ in hyperparameters.given]
    optimizer: dict[str, Any] = {}
    for (parameter, group, key), leaf in _by_address(state).items():
        part = own[parameter] if parameter is not None else optimizer
        (part if group is None else shared[group])[key] = keep(leaf)
    return {
        "rule": hyperparameters.rule.name,
        "optimizer": optimizer,
        "state": own,
        "shared": shared,
        "groups": _members(stepper),
        "param_groups": [_numeric(_values(hyperparameters, i)) for i in range(len(shared))],
        **order.order_stamp(stepper.parameters),
        **({"shard": _extents(state)} if state.parts else {}),
    }


def _extents(state: FlatState) -> dict[str, list[int]]:
    return {state.parameters.names[owner]: [*extent] for owner, *extent in state.parts.values()}


def _by_address(state: FlatState) -> dict[Address, Any]:
    addresses = state.addresses
    leaves = dict(zip(addresses, state.leaves(), strict=True))
    if len(leaves) < len(addresses):
        [(repeated, _)] = collections.Counter(addresses).most_common(1)
        raise ValueError(
            f"two parts of the rule's state are both called {_describe(repeated)}, so one would "
            "be lost; give them different names"
        )
    return leaves


def _members(stepper: Stepper) -> list[list[str]]:
    members: list[list[str]] = [[] for _ in stepper.hyperparameters.given]
    for name, group in zip(stepper.parameters.names, stepper.parameters.group_of, strict=True):
        members[group].append(name)
    return members


def _values(hyperparameters: Hyperparameters, group: int) -> dict[str, Any]:
    """Defaults count too, since the optimizer that loads them may have been given others."""
    defaults = {name: hyperparameters.rule.default(name) for name in hyperparameters.rule.arguments}
    return defaults | hyperparameters.given[group] | hyperparameters.labels[group]


def _numeric(values: Mapping[Any, Any]) -> dict[str, Any]:
    def number(value: Any) -> Any:
        return value.item() if hasattr(value, "item") else value

    found = {}
    for name, value in values.items():
        if not isinstance(name, str) or callable(value):  # A dtype may be a class.
            continue
        if is_real(value):
            found[name] = number(value)
        elif type(value) in (tuple, list) and all(map(is_real, value)):
            found[name] = type(value)(map(number, value))
    return found


def prepare_load(
    stepper: Stepper, saved: Any, arrays: list[Array] | None = None
) -> Callable[[], None]:
    """Check all of `saved`, and return the function that writes it over the state.

    `arrays` are what the parameters will hold by then, if that is not what they hold now.
    """
    if not isinstance(saved, Mapping) or not all(
        isinstance(saved.get(part), kind) for part, kind in PARTS.items()
    ):
        raise ValueError(f"expected a dict from state_dict(), with the keys {list(PARTS)}")
    order.check_order(saved)
    refuse(_differences_in_names(stepper, saved))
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
    arrays = arrays or checks.checked_parameters(stepper.parameters)
    state = stepper.state_for(arrays, hyperparameters)
    # The last norm is a report, which optimizers with other options need not agree on.
    norm = Address(None, None, "grad_norm")
    ours = _by_address(state)
    if norm in ours:
        values.setdefault(norm, NO_NORM)
    else:
        values.pop(norm, None)
    if (bias := Address(None, None, "average_bias")) in ours:
        # In format 1 the initial weights made up the rest of the average, so it has no bias.
        values.setdefault(bias, float(steps == 0))
    if "shard" not in saved:
        values |= _own_parts(state, arrays, values)
    elif saved["shard"] != _extents(state):
        refuse(["it holds the shard of another rank; optimcore.save writes one file for all"])
    refuse(_differences_in_state(ours, values))
    refuse(_differences_in_order(stepper, ours, arrays, saved["groups"]))
    place = place_of_first(arrays)

    def commit() -> None:
        loaded = state.holding([_overwritten(x, values[key], place) for key, x in ours.items()])
        stepper.restore(loaded, hyperparameters)

    return commit


def _own_parts(
    state: FlatState, arrays: list[Array], saved: dict[Address, Any]
) -> dict[Address, Any]:
    """Return what a sharded state keeps of the whole tensors that were saved."""
    owners = dict(
        itertools.compress(zip(state.addresses, state.owners, strict=True), state.are_parts)
    )
    whole = {address: saved[address] for address in owners if address in saved}
    refuse(_differences_in_state({address: arrays[i] for address, i in owners.items()}, whole))
    return {address: part_of(x, state.parts[owners[address]]) for address, x in whole.items()}


def place_of_first(arrays: list[Array]) -> Place:
    """Return where to put an array that has no counterpart yet."""
    return next((place_of(array) for array in arrays if array is not None), HOST)


def read_for(stored: Stored, target: Array) -> Array:
    """Return values to assign to `target`. For NumPy that takes no second copy."""
    values = stored.whole()
    return values if place_of(target) == HOST else own_copy(values, like=target)


def _overwritten(leaf: Any, value: Any, place: Place) -> Any:
    if is_writable(leaf):
        leaf[...] = read_for(value, leaf) if isinstance(value, Stored) else own_copy(value, leaf)
        return leaf
    value = value.whole() if isinstance(value, Stored) else value
    if is_array(value) and not is_array(leaf):  # A rule may start a sum as the number 0.
        return place.copy(value)
    return own_copy(value, like=leaf)


def _with_saved_values(current: Hyperparameters, groups: list[Any], steps: int) -> Hyperparameters:
    loaded = current.copy()
    changes: dict[int, dict[str, Any]] = {}
    for group, saved in enumerate(groups):
        changes[group] = {}
        ours = _numeric(_values(current, group))
        for key, value in _numeric(saved).items():
            if not (name := current.argument_for(key)):
                loaded.labels[group][key] = value
            elif value != ours.get(name) and not callable(current.value(group, name)):
                changes[group][name] = value
    loaded.assign(changes, steps)
    return loaded


def _differences_in_names(stepper: Stepper, saved: Mapping[str, Any]) -> list[str]:
    found = []
    rule, groups = stepper.hyperparameters.rule.name, len(stepper.hyperparameters.given)
    if saved["rule"] != rule:
        found.append(f"it is for the rule {saved['rule']}, and this optimizer's is {rule}")
    if {len(saved[part]) for part in ("shared", "groups", "param_groups")} != {groups}:
        found.append(f"it has {len(saved['param_groups'])} groups, and this optimizer has {groups}")
    names = dict.fromkeys(stepper.parameters.names)
    found += [f"parameter {name!r} is missing" for name in names if name not in saved["state"]]
    found += [f"parameter {name!r} is extra" for name in saved["state"] if name not in names]
    parts = (*saved["state"].values(), *saved["shared"], *saved["param_groups"])
    if not all(isinstance(part, Mapping) for part in parts):
        found.append("its entries for parameters and groups are not all dicts")
    if not all(isinstance(members, list) for members in saved["groups"]):
        return [*found, "its groups are not all lists of names"]
    theirs = {str(name): i for i, members in enumerate(saved["groups"]) for name in members}
    return found + [
        f"parameter {name!r} was in group {theirs.get(name)}, and is in group {group}"
        for name, group in zip(names, stepper.parameters.group_of, strict=True)
        if name in saved["state"] and theirs.get(name) != group
    ]


def _differences_in_order(
    stepper: Stepper, leaves: dict[Address, Any], arrays: list[Array], saved: list[list[str]]
) -> list[str]:
    """An array for a whole group, as under `flatten`, cannot be matched by name."""
    pairs = zip(stepper.parameters.names, arrays, strict=True)
    sizes = {name: math.prod(array.shape) for name, array in pairs if array is not None}
    owners = {address.parameter for address in leaves if address.key not in KEYS_OF_OPTIONS}
    members = _members(stepper)

    def spans(shape: tuple[int, ...], names: list[str]) -> bool:
        # Beside each parameter's own state, a short vector is a history, as in L-BFGS.
        total = sum(sizes.get(name, 0) for name in names)
        return total in shape or (len(shape) > 0 and not owners.issuperset(names))

    return [
        f"{_describe(address)} spans the parameters, so they must be listed in the saved order"
        for address, leaf in leaves.items()
        if address.group is not None
        and members[address.group] != saved[address.group]
        and spans(getattr(leaf, "shape", ()), members[address.group])
    ]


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
        raise ValueError(
            f"the saved state does not fit this optimizer: {listed}. Make the optimizer as the "
            "saved one was made."
        )
