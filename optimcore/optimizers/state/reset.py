"""`opt.reset`: give some parameters, or all, their first state again."""

import fnmatch
import reprlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from optimcore.arrays.namespace import is_array
from optimcore.fusion.trace.graph import SHARED
from optimcore.optimizers.state.filling import Filling
from optimcore.optimizers.state.flat import Address, FlatState
from optimcore.params.checks import spec_of
from optimcore.params.parameters import Parameters


def selected(parameters: Parameters, params: Any) -> set[int]:
    """Return the positions for a name, a glob, a parameter, or any nest of those."""
    try:
        if isinstance(params, tuple):  # A collection here, and not a path.
            raise KeyError(params)
        return {parameters.position_of(params)}
    except KeyError:
        pass
    if isinstance(params, str):
        names = enumerate(parameters.names)
        if found := {i for i, name in names if fnmatch.fnmatchcase(name, params)}:
            return found
    elif callable(getattr(params, "parameters", None)):
        return selected(parameters, params.parameters())
    elif isinstance(params, Iterable) and not is_array(params) and not hasattr(params, "grad"):
        members = params.values() if isinstance(params, Mapping) else params
        return set().union(*(selected(parameters, member) for member in members))
    raise ValueError(
        f"{reprlib.repr(params)} is none of this optimizer's parameters, and nothing was reset; "
        f"pass the parameters themselves, or names or globs for {reprlib.repr(parameters.names)}"
    )


def prepare_reset(
    old: FlatState, fresh: FlatState, positions: Collection[int] | None, is_loading: bool
) -> tuple[FlatState, Filling]:
    """Return the next state, and the writes that put first values into the arrays it keeps.

    Shared state of the rule is reset once all the parameters of its group are.
    """
    group_of = old.parameters.group_of
    chosen = range(len(group_of)) if positions is None else positions
    going_on = {group for i, group in enumerate(group_of) if i not in chosen}
    touched = {group_of[i] for i in chosen}
    before, first = (dict(zip(x.addresses, x.leaves(), strict=True)) for x in (old, fresh))
    filling = Filling()

    def next_leaf(address: Address, owner: int) -> Any:
        now: Any = before.get(address)
        new = first.get(address)
        if is_loading:
            is_reset = owner in chosen
        elif owner != SHARED:
            is_reset = owner in chosen and address.key != "residual"  # That is part of the weight.
        elif address.group is None:
            is_reset = not going_on and address.key in ("pending", "window_weight", "average_bias")
        else:
            is_reset = address.group not in going_on
            if not is_reset and address.group in touched and is_array(now) and now.shape:
                raise ValueError(
                    f"the rule's {address.key!r} spans the parameters, so it cannot be reset for "
                    "some; reset the whole group"
                )
        if not is_reset:
            return now
        if address not in first:
            raise ValueError(
                f"the rule's first state has no {address.key!r}, so it cannot be reset for some "
                "parameters; call reset() for all"
            )
        is_alike = is_array(now) and is_array(new) and spec_of(now) == spec_of(new)
        return filling.add(now, new) if is_alike else new

    form = old if going_on else fresh
    return form.holding(list(map(next_leaf, form.addresses, form.owners))), filling
