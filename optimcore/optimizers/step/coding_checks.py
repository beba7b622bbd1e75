"""Refuse `state_dtype` and `stochastic_rounding` where they could not take effect."""

from collections.abc import Iterable

import numpy as np
import optree

from optimcore import tree
from optimcore.arrays.interrupts import interruptible
from optimcore.arrays.memory import broadcasting_zeros, place_of, read_only
from optimcore.arrays.namespace import Array, is_16_bit, is_complex
from optimcore.optimizers.hyperparameters import Hyperparameters
from optimcore.optimizers.options import Options
from optimcore.optimizers.overrides import shown
from optimcore.optimizers.step import invoking, subgroups
from optimcore.optimizers.step.function import StepFunction
from optimcore.tree import moments


def check_libraries(function: StepFunction, arrays: list[Array]) -> None:
    """Both options work on the bits of floats, which the array API does not show."""
    for position, array in enumerate(arrays):
        if array is not None and not hasattr(array, "view"):
            rounds = function.options.stochastic_rounding
            if rounds or function.option("state_dtype", position):
                raise TypeError(
                    f"{'stochastic_rounding' if rounds else 'state_dtype'} needs the bits of "
                    f"{function.parameters.names[position]!r}, which {place_of(array).library} "
                    "arrays do not show; leave the option out"
                )


def check_moments(
    function: StepFunction,
    hyperparameters: Hyperparameters,
    arrays: list[Array],
    before: tuple[Hyperparameters, Options] | None = None,
) -> None:
    """Refuse a `state_dtype` that is new since `before`, if it finds no moment.

    An older one stays, so that a schedule may take SGD's momentum to 0.
    """
    known = _requests(*before) if before else {}
    requests = _requests(hyperparameters, function.options)
    if not (new := {whose: x for whose, x in requests.items() if whose not in known}):
        return
    lacks = _lack_moments(function, hyperparameters, arrays)
    for whose, positions in new.items():
        if all(lacks[position] for position in positions):
            raise ValueError(
                f"{whose} would have no effect, because {hyperparameters.rule.name} keeps no "
                "moments with these arguments; leave it out, or have the rule's init make them "
                "with oc.moments_like(params)"
            )


def _requests(hyperparameters: Hyperparameters, options: Options) -> dict[str, Iterable[int]]:
    """Return the positions of the subgroups that each use of the option is for, by its name."""
    everyone, overrides = hyperparameters.static_args.subgroups, hyperparameters.overrides
    found: dict[str, Iterable[int]] = {}
    if options.state_dtype:
        found["state_dtype"] = range(len(everyone))
    for group in range(len(hyperparameters.given)):
        if hyperparameters.options_of(group).get("state_dtype"):
            members = [i for i, x in enumerate(everyone) if x.group == group]
            found[f"the state_dtype of group {group}"] = members
    for position, (key, own) in enumerate(zip(overrides.keys, overrides.options, strict=True)):
        if own.get("state_dtype"):
            members = [i for i, x in enumerate(everyone) if position in x.matched]
            found[f"the state_dtype of override {position}, {shown(key)},"] = members
    return found


def _lack_moments(
    function: StepFunction, hyperparameters: Hyperparameters, arrays: list[Array]
) -> list[bool]:
    """Say of each subgroup whether it has data, and yet no marked array in its first state."""
    static_args = function.static_args
    with interruptible(), np.errstate(all="ignore"), broadcasting_zeros():
        params = function.parameters.as_trees(tree.map(_stand_in, arrays))
        with moments.marking() as marked:
            states = invoking.init(static_args, hyperparameters.dynamic_args, params, True)
    shares = subgroups.split(static_args, params)
    return [
        bool(tree.leaves(share)) and marked.keys().isdisjoint(map(id, optree.tree_leaves(state)))
        for share, state in zip(shares, subgroups.split_states(static_args, states), strict=True)
    ]


def _stand_in(array: Array) -> Array:
    """A complex parameter's moments may lose their marks, and a 16-bit one would need a copy."""
    if is_complex(array) or is_16_bit(array):
        place = place_of(array)
        return place.zeros(tuple(array.shape), place.xp.float32)
    return read_only(array)
