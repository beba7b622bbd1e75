"""The option `lazy`: rows that a sparse gradient does not list stay, and so does their state."""

import math
from typing import TYPE_CHECKING, Any

from optimcore.arrays.namespace import Array, array_namespace, is_array
from optimcore.fusion.trace.graph import SHARED
from optimcore.params.checks import is_floating

if TYPE_CHECKING:
    from optimcore.optimizers.state.flat import FlatState
    from optimcore.optimizers.step.function import StepFunction

KEY = "<listed>"
"""Among the step's keywords, each sparse gradient's mask of rows, by its parameter's position."""


def is_lazy(function: "StepFunction", position: int) -> bool:
    """Whether a parameter's other rows are left alone: as asked, or since they would not change."""
    options = function.options
    if function.option("lazy", position):
        return True
    if function.option("state_dtype", position) == "int8":  # Its blocks cross the rows.
        return False
    is_local = options.update_every == 1 and options.comm is None
    return is_local and function.static_args.ignores_zeros(function.subgroup_of(position))


def on_listed(mask: Array, new: Any, old: Any) -> Any:
    """Return `new` in the listed rows and `old` in the others. What has no rows is all new."""
    has_rows = mask is not None and is_array(old) and tuple(old.shape[:1]) == tuple(mask.shape)
    if not (has_rows and getattr(new, "shape", None) == old.shape):
        return new
    xp = array_namespace(old)
    return xp.where(xp.reshape(mask, (*mask.shape, *[1] * (old.ndim - 1))), new, old)


def asked_for(function: "StepFunction") -> list[int]:
    """Return the positions of the lazy parameters, unless an option cannot go with them."""
    options, rule = function.options, function.static_args.rule
    values = {local.get("lazy", options.lazy) for local in function.static_args.local_options}
    if rule.is_lazy and False in (*values, options.lazy):
        raise ValueError(f"{rule.name} is always lazy; for dense steps, use Adam")
    if True not in values:
        return []
    if options.update_every > 1 or options.comm is not None:
        option = "update_every" if options.update_every > 1 else "comm"
        raise ValueError(
            f"{option} cannot go with {rule.name if rule.is_lazy else 'lazy=True'}, since its sum "
            "of gradients is dense; join the Rows yourself, or use a rule that is not lazy"
        )
    names = function.parameters.names
    positions = [i for i in range(len(names)) if function.option("lazy", i)]
    for position in positions:
        if function.option("state_dtype", position) == "int8":
            raise ValueError(
                f"{names[position]!r} cannot be lazy with state_dtype='int8', whose blocks cross "
                "its rows; give it state_dtype='bfloat16' or None, in a group or an override"
            )
    return positions


def check_state(state: "FlatState", positions: list[int]) -> None:
    """Refuse a rule that keeps a lazy parameter's rows in state that cannot be cut into rows."""
    if state.evaluates_loss:
        raise ValueError("a rule that evaluates the loss again cannot honour lazy; leave that out")
    parameters = state.parameters
    shapes = {i: spec.shape for i in positions if (spec := state.specs[i]) and spec.shape}
    of_group = {parameters.group_of[i]: i for i in shapes}
    for leaf, owner, path, address in zip(
        state.leaves(), state.owners, state.paths, state.addresses, strict=True
    ):
        if not (is_array(leaf) and is_floating(leaf) and math.prod(leaf.shape) > 1):
            continue
        position = of_group.get(path[1]) if owner == SHARED else owner
        if position in shapes and (
            owner == SHARED or not _is_by_rows(tuple(leaf.shape), shapes[position])
        ):
            raise ValueError(
                f"{parameters.names[position]!r} cannot be lazy, because the rule's state "
                f"{address.key!r}, of shape {tuple(leaf.shape)}, does not belong to single rows of "
                "it; use an elementwise rule for it, or leave lazy out"
            )


def _is_by_rows(slot: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    rows, *rest = shape
    # A vector beside a square matrix might as well be for its columns.
    return slot in (shape, (rows, *[1] * len(rest))) or (slot == (rows,) and rows not in rest)
