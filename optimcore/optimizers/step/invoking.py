"""Call each group's `init` and `update`, so that a user's rule sees the calls of a loop by hand."""

import contextlib
import functools
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from optimcore import tree
from optimcore.arrays import memory
from optimcore.arrays.context import setting
from optimcore.arrays.namespace import Array, at_least_float32, is_array
from optimcore.optimizers import side_effects
from optimcore.optimizers.static_args import StaticArgs
from optimcore.optimizers.step import subgroups
from optimcore.transforms import combining, jax_types, mistakes
from optimcore.tree import Tree, groups

if TYPE_CHECKING:
    from optimcore.optimizers.step.function import StepFunction


def init(
    static_args: StaticArgs, dynamic_args: Sequence[float], params: list[Tree], is_probe: bool
) -> list[Any]:
    """Return each group's first state. Only a group's first call that is no probe leaves a mark."""
    with subgroups.shares_of(static_args, params) as shares, setting(jax_types.is_off, True):
        states = _init(static_args, dynamic_args, shares, is_probe)
    return subgroups.joined_states(static_args, states)


def _init(
    static_args: StaticArgs, dynamic_args: Sequence[float], params: list[Tree], is_probe: bool
) -> list[Any]:
    rule, instances = static_args.rule, static_args.rule.instances
    if static_args.is_ours:
        rules = [static_args.build(group, dynamic_args) for group in range(len(params))]
        with setting(combining.init_is_plain, static_args.is_our_class):
            return groups.run_groups(lambda group: rules[group].init(params[group]), params)

    def first_state(group: int) -> Any:
        arguments = static_args.arguments(group, dynamic_args)
        if is_probe or group in instances.started:
            spare = rule.spare(group, arguments)
            with side_effects.undone(spare), mistakes.explained(params[group]):
                # A container that `init` filled, and returned, is about to be emptied.
                return tree.map(lambda leaf: leaf, spare.init(params[group]))
        kept = rule.kept(group, arguments)
        before = side_effects.Snapshot(kept)
        try:
            with mistakes.explained(params[group]):
                state = kept.init(params[group])
        except BaseException:  # It may only have stopped at a reduction.
            side_effects.take_back(before.writes())
            before.random.restore()
            raise
        if writes := before.writes():
            instances.first_writes[group] = _checksum(params[group]), writes
        return state

    states = groups.run_groups(first_state, params)
    if not is_probe:
        instances.started = set(range(len(params)))
    return states


def init_again(
    function: "StepFunction", dynamic_args: Sequence[float], arrays: list[Array], first_group: int
) -> None:
    """Before their first update, repeat an `init` with side effects for groups with new weights."""
    instances = function.static_args.rule.instances
    if not instances.first_writes:
        return
    arrays = list(map(memory.read_only, arrays))
    params = function.parameters.as_trees(tree.map(at_least_float32, arrays))
    params = subgroups.split(function.static_args, params)
    starting = (i for i, x in enumerate(function.static_args.subgroups) if x.group >= first_group)
    first = {i: instances.first_writes[i] for i in starting if i in instances.first_writes}
    if all(checksum == _checksum(params[group]) for group, (checksum, _) in first.items()):
        return
    for group in sorted(first, reverse=True):
        side_effects.take_back(first[group][1])
        instances.started.discard(group)
    function.init(dynamic_args, arrays, is_probe=False)


def _checksum(params: Tree) -> int:
    arrays = (memory.to_numpy(x) for x in tree.leaves(params) if is_array(x))
    return functools.reduce(lambda total, x: zlib.crc32(x.tobytes(), total), arrays, 0)


@subgroups.by_subgroup
def traced_update(
    static_args: StaticArgs,
    dynamic_args: Sequence[Any],
    grads: list[Tree],
    states: list[Any],
    params: list[Tree],
    extras: list[dict[str, Any]],
) -> list[Any]:
    """Return each group's updates and state, from rules that are built for this call."""
    rules = [static_args.build(group, dynamic_args) for group in range(len(params))]
    return groups.run_groups(
        lambda i: mistakes.pair(rules[i].update(grads[i], states[i], params[i], **extras[i])),
        params,
    )


def update(static_args: StaticArgs, *arguments: Any) -> list[Any]:
    """As `traced_update`, for an eager step."""
    return (traced_update if static_args.is_ours else _kept_update)(static_args, *arguments)


@subgroups.by_subgroup
def _kept_update(
    static_args: StaticArgs,
    dynamic_args: Sequence[float],
    grads: list[Tree],
    states: list[Any],
    params: list[Tree],
    extras: list[dict[str, Any]],
) -> list[Any]:
    """Return each group's updates and state, from one call of the rule that the group keeps."""
    rule = static_args.rule
    rules = [rule.kept(i, static_args.arguments(i, dynamic_args)) for i in range(len(params))]

    def checked(i: int) -> Any:
        with mistakes.explained(params[i]):
            result = rules[i].update(grads[i], states[i], params[i], **extras[i])
        mistakes.check_result(result, grads[i], states[i])
        return result

    if len(params) == 1:
        return [checked(0)]
    before = side_effects.Snapshot(rules)

    def before_repeating() -> None:
        if writes := before.writes():
            side_effects.take_back(writes)
            raise ValueError(
                "the groups' rules reduce over their parameters in different orders, so update "
                "would have to run twice, and it has side effects; keep what it changes in the "
                "state, or give each group an optimizer of its own"
            )
        before.random.restore()

    return groups.run_groups(checked, params, groups.Pausing(_as_here(params), before_repeating))


def _as_here(params: list[Tree]) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Return what gives another thread this one's device, stream and handling of errors."""
    place = memory.place_of(tree.leaves(params)[0])
    stream = sys.modules["cupy"].cuda.get_current_stream() if place.library == "cupy" else None

    @contextlib.contextmanager
    def setting() -> Iterator[None]:
        with np.errstate(all="ignore"), place.activated(), stream or contextlib.nullcontext():
            yield

    return setting
