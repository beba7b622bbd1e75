"""The state and hyperparameters as plain dicts, and the checks on loading them."""

import collections
import itertools
import math
import re
import reprlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from optimcore.arrays.memory import HOST, Place, place_of
from optimcore.arrays.namespace import Array, is_16_bit, is_array
from optimcore.arrays.wording import brief
from optimcore.fusion.trace.graph import LARGEST_EXACT_INTEGER
from optimcore.optimizers.state import recoding, settings
from optimcore.optimizers.state.filling import Filling
from optimcore.optimizers.state.flat import (
    KEYS_OF_OPTIONS,
    NO_NORM,
    Address,
    FlatState,
    own_copy,
    shared_out,
)
from optimcore.optimizers.state.stored import Stored, part_of
from optimcore.optimizers.step import precision
from optimcore.optimizers.step.stepper import Stepper
from optimcore.params import checks, order

VERSION = 2

PARTS: dict[str, type] = {"rule": str, "optimizer": Mapping, "state": Mapping}
PARTS |= {"shared": list, "groups": list, "param_groups": list}

_NO_RESIDUALS = "stochastic_rounding"
_MOST_LISTED = 8
_COUNT = re.compile(r"(.*_)?(count|steps?|iterations)|pending|skips_in_a_row")
_RANGES = {
    "loss_scale": (1 / precision._SCALE_LIMIT, precision._SCALE_LIMIT),
    "average_bias": (0, 1),
    "window_weight": (0, sys.float_info.max),
    "skipped": (0, 1),
}


def state_dict(
    stepper: Stepper, state: FlatState, keep: Callable[[Any], Any] = own_copy
) -> dict[str, Any]:
    """Return the state by name, with `keep` applied to each leaf."""
    hyperparameters = stepper.hyperparameters
    own: dict[str, Any] = {name: {} for name in stepper.parameters.names}
    shared: list[dict[str, Any]] = [{} for _ in hyperparameters.given]
    optimizer: dict[str, Any] = {}
    for position, ((parameter, group, key), leaf) in enumerate(_by_address(state).items()):
        if state.is_norm(position):
            continue
        part = own[parameter] if parameter is not None else optimizer
        (part if group is None else shared[group])[key] = keep(leaf)
    if state.frozen:
        optimizer["frozen"] = [state.parameters.names[i] for i in sorted(state.frozen)]
    if state.function.options.stochastic_rounding:
        optimizer[_NO_RESIDUALS] = True
    return {
        "version": VERSION,
        "rule": hyperparameters.rule.name,
        "optimizer": optimizer,
        "state": own,
        "shared": shared,
        "groups": _members(stepper),
        "param_groups": settings.param_groups(hyperparameters),
        "settings": settings.describe(stepper, stepper.parameters.data()),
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


def prepare_load(
    stepper: Stepper, saved: Any, arrays: list[Array] | None = None, filling: Filling | None = None
) -> Callable[[], None]:
    """Check all of `saved`, and return the function that writes it over the state.

    `arrays` are what the parameters will hold by then, if that is not what they hold now. The
    function also writes what `filling` has been given, and needs no more memory.
    """
    if not isinstance(saved, Mapping) or not all(
        isinstance(saved.get(part), kind) for part, kind in PARTS.items()
    ):
        raise ValueError(f"expected a dict from state_dict(), with the keys {list(PARTS)}")
    if saved.get("version", 1) not in range(1, VERSION + 1):
        raise ValueError(
            f"the saved state has format version {saved['version']!r}, and this optimcore reads up "
            f"to {VERSION}; install a newer one"
        )
    order.check_order(saved)
    refuse(_differences_in_names(stepper, saved))
    described = saved.get("settings")
    if described is not None and not settings.is_well_formed(described, len(saved["groups"])):
        raise ValueError("the saved 'settings' are not as state_dict() gives them")
    values = {Address(None, None, key): value for key, value in saved["optimizer"].items()}
    frozen = _frozen_positions(stepper, saved, values.pop(Address(None, None, "frozen"), []))
    for group, shared in enumerate(saved["shared"]):
        values |= {Address(None, group, key): value for key, value in shared.items()}
    for name, own in saved["state"].items():
        values |= {Address(name, None, key): value for key, value in own.items()}
    for key in ("steps", "pending"):
        count = values.get(Address(None, None, key))
        if type(count) is not int or not 0 <= count <= LARGEST_EXACT_INTEGER:
            raise ValueError(f"the saved count {key!r} must be a whole number, not {brief(count)}")
    steps, pending = saved["optimizer"]["steps"], saved["optimizer"]["pending"]
    try:
        hyperparameters, options = settings.loaded(stepper, saved)
    except (TypeError, OverflowError) as error:
        raise ValueError(f"a saved hyperparameter or option is not valid: {error}") from error
    if pending >= options.update_every:
        refuse([f"it holds {pending} micro-batches, which update_every is too small for"])

    arrays = arrays or checks.checked_parameters(stepper.parameters)
    if described:
        refuse(list(settings.differences(described, hyperparameters, stepper, arrays)))
    state = stepper.state_for(arrays, hyperparameters, options=options, without=frozen)
    # The last norm is a report, which optimizers with other options need not agree on.
    norm = Address(None, None, "grad_norm")
    ours, grown = _by_address(state), set()
    if not (described and described.get("overrides")):
        values = shared_out(values, state.addresses)
    if norm in ours:
        values.setdefault(norm, NO_NORM)
    else:
        values.pop(norm, None)
    recorded = {address: NO_NORM for i, address in enumerate(ours) if state.is_norm(i)}
    values |= recorded
    if (bias := Address(None, None, "average_bias")) in ours:
        # In format 1 the initial weights made up the rest of the average, so it has no bias.
        values.setdefault(bias, float(steps == 0))
    if (weight := Address(None, None, "window_weight")) in ours:
        values.setdefault(weight, float(pending))  # In format 1 each micro-batch weighs 1.
    for address, default in _defaults(state).items():
        values.setdefault(address, default)
        ours[address] = default
        if isinstance(default, float) and form_of(values[address]).startswith("shape"):
            grown.add(address)
    refuse([f"{_describe(address)} {fault}" for address, fault in recoding.faults(values, state)])
    values = recoding.converted(values, state)
    _match_residuals(state, arrays, values, frozen, is_shard="shard" in saved)
    # An optimizer that keeps state for all makes the first values, once it has the weights.
    unsaved = {x: ours[x] for x, i in zip(ours, state.owners, strict=True) if i in frozen}
    if "shard" not in saved:
        values |= _own_parts(state, arrays, values, frozen) | unsaved
    elif saved["shard"] != _extents(state):
        refuse(["it holds the shard of another rank; optimcore.save writes one file for all"])
    refuse(_differences_in_state(ours, values | {x: ours[x] for x in grown}))
    lasting = {address: x for address, x in ours.items() if address not in recorded}
    refuse(_differences_in_order(stepper, lasting, arrays, saved["groups"]))
    refuse(_impossible_numbers(state, values))
    place, writes = place_of_first(arrays), filling or Filling()
    loaded = state.holding([_prepared(x, values[key], place, writes) for key, x in ours.items()])
    assigned_options = stepper.assigned_options.union(described["options"] if described else ())

    def commit() -> None:
        writes.write()
        stepper.restore(loaded, hyperparameters)
        stepper.assigned_options = assigned_options
        if unsaved:
            stepper.prepare_reset(frozen, is_loading=True)()

    return commit


def _match_residuals(
    state: FlatState,
    arrays: list[Array],
    saved: dict[Address, Any],
    frozen: frozenset[int],
    is_shard: bool,
) -> None:
    """Drop the saved residuals, or start them at 0, if only one of the runs rounds at random."""
    were_dropped = saved.pop(Address(None, None, _NO_RESIDUALS), False) is True
    for position, (name, array) in enumerate(zip(state.parameters.names, arrays, strict=True)):
        if array is None or not is_16_bit(array) or position in frozen:
            continue
        address = Address(name, None, "residual")
        if state.function.options.stochastic_rounding:
            saved.pop(address, None)
        elif were_dropped:
            shape = tuple((state.parts[position] if is_shard and state.parts else array).shape)
            zeros = Stored(shape, np.dtype("float32"), lambda a, b: np.zeros(b - a, "float32"))
            saved.setdefault(address, zeros)


def _defaults(state: FlatState) -> dict[Address, Any]:
    """Return the fields that a file may lack. One that starts as a float may grow to any shape."""
    found = {}
    for address, accessor in zip(state.addresses, state.structure.accessors(), strict=True):
        kind, field = accessor[-1].type, getattr(accessor[-1], "field", "")
        if getattr(kind, "loads_defaults", False) and field in kind._field_defaults:
            found[address] = kind._field_defaults[field]
    return found


def _frozen_positions(stepper: Stepper, saved: Mapping[str, Any], names: Any) -> frozenset[int]:
    if not isinstance(names, list) or not all(
        isinstance(name, str) and saved["state"].get(name) == {} for name in names
    ):
        refuse(["its 'frozen' is not a list of the parameters that have no state"])
    return frozenset(map(stepper.parameters.position_of, names))


def _own_parts(
    state: FlatState, arrays: list[Array], saved: dict[Address, Any], frozen: frozenset[int]
) -> dict[Address, Any]:
    """Return what a sharded state keeps of the whole tensors that were saved."""
    forms, parts = {}, {}
    for leaf in itertools.compress(range(len(state.owners)), state.are_parts):
        if (owner := state.owners[leaf]) not in frozen:
            address, is_scales = state.addresses[leaf], leaf in state.codes_of_scales
            shape, parts[address] = state.share_of(leaf)
            forms[address] = np.broadcast_to(np.int32(0), shape) if is_scales else arrays[owner]
    whole = {address: saved[address] for address in forms if address in saved}
    refuse(_differences_in_state(forms, whole))
    return {address: part_of(x, parts[address]) for address, x in whole.items()}


def place_of_first(arrays: list[Array]) -> Place:
    """Return where to put an array that has no counterpart yet."""
    return next((place_of(array) for array in arrays if array is not None), HOST)


def _prepared(leaf: Any, value: Any, place: Place, filling: Filling) -> Any:
    if is_array(leaf):
        return filling.add(leaf, value)
    value = value.whole() if isinstance(value, Stored) else value
    return (
        place.copy(value) if is_array(value) else value
    )  # A rule may start a sum as the number 0.


def _impossible_numbers(state: FlatState, saved: dict[Address, Any]) -> list[str]:
    """A checksum shows that a file is as it was written, not that a run could have written it."""
    found = []
    entries = zip(state.addresses, state.leaves(), state.structure.accessors(), strict=True)
    for address, leaf, accessor in entries:
        value, field = saved[address], getattr(accessor[-1], "field", "")
        is_ours = accessor[-1].type.__module__.startswith("optimcore.")
        is_count = is_ours and type(leaf) is int and _COUNT.fullmatch(field)
        low, high = -sys.float_info.max, sys.float_info.max
        if is_count or (len(accessor) == 1 and field in _RANGES):
            low, high = (0, LARGEST_EXACT_INTEGER) if is_count else _RANGES[field]
            value = value.whole() if isinstance(value, Stored) else value
            value = float(value) if is_array(value) else value
        elif type(value) is not int or type(leaf) is int:  # A seed may have any size.
            continue
        if not low <= value <= high or (is_count and value % 1):
            kind = "a whole number" if is_count else "a number"
            shown = value if type(value) is float or abs(value) < 2**64 else "far too large"
            found.append(f"{_describe(address)} is {shown}, and must be {kind} in [{low}, {high}]")
    return found


def _differences_in_names(stepper: Stepper, saved: Mapping[str, Any]) -> list[str]:
    found = []
    rule, groups = stepper.hyperparameters.rule.name, len(stepper.hyperparameters.given)
    if saved["rule"] != rule:
        found.append(f"it is for the rule {saved['rule']}, and this optimizer's is {rule}")
    if {len(saved[part]) for part in ("shared", "groups", "param_groups")} != {groups}:
        found.append(f"it has {len(saved['param_groups'])} groups, and this optimizer has {groups}")
        if added := saved["groups"][groups:]:
            found[-1] += (
                ", so before loading, call add_param_group for each that the run added, in this "
                f"order: {reprlib.repr(added)}"
            )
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
