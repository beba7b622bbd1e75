"""Hand each subgroup its share of a group's trees, and put the results together again.

The state of a group with several subgroups is a dict of their states, by label.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import optree

from optimcore import tree
from optimcore.arrays.context import setting
from optimcore.optimizers.overrides import Subgroup
from optimcore.optimizers.static_args import StaticArgs
from optimcore.tree import Tree, groups


def split(static_args: StaticArgs, trees: list[Tree]) -> list[Tree]:
    """Given a tree for each group, return one for each subgroup."""
    return [_share(static_args, x, trees[x.group]) for x in static_args.subgroups]


@contextlib.contextmanager
def shares_of(static_args: StaticArgs, params: list[Tree]) -> Iterator[list[Tree]]:
    """Split the parameters for a block in which a mask's function still sees whole groups."""
    shares = split(static_args, params)
    pairs = zip(shares, static_args.subgroups, strict=True)
    wholes = {id(x): params[group] for x, (group, _) in pairs if group in static_args.splits}
    with setting(groups.whole_groups, wholes):
        yield shares


def _share(static_args: StaticArgs, subgroup: Subgroup, whole: Tree) -> Tree:
    if subgroup.group not in static_args.splits:
        return whole
    own, labels = subgroup.label, static_args.splits[subgroup.group]
    return tree.map(lambda label, x: x if label == own else None, labels, whole)


def split_states(static_args: StaticArgs, states: Sequence[Any]) -> list[Any]:
    """Given a state for each group, return one for each subgroup."""
    subgroups, splits = static_args.subgroups, static_args.splits
    return [states[x.group][x.label] if x.group in splits else states[x.group] for x in subgroups]


def joined_states(static_args: StaticArgs, states: Sequence[Any]) -> list[Any]:
    """Given a state for each subgroup, return one for each group."""
    by_group: dict[int, Any] = {}
    for subgroup, state in zip(static_args.subgroups, states, strict=True):
        if subgroup.group in static_args.splits:
            by_group.setdefault(subgroup.group, {})[subgroup.label] = state
        else:
            by_group[subgroup.group] = state
    return list(by_group.values())


def joined(labels: Tree, shares: dict[str, Tree]) -> Tree:
    """Return one tree like a group's parameters, given such a tree for each of its labels."""
    own, structure = optree.tree_flatten(labels)
    leaves = {label: structure.flatten_up_to(share) for label, share in shares.items()}
    return structure.unflatten([leaves[label][i] for i, label in enumerate(own)])


def by_subgroup(update: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    """Make a function that updates each subgroup into one that takes and returns whole groups."""

    @functools.wraps(update)
    def by_group(
        static_args: StaticArgs,
        dynamic_args: Sequence[Any],
        grads: list[Tree],
        states: list[Any],
        params: list[Tree],
        extra: dict[str, Any],
    ) -> list[Any]:
        subgroups, splits = static_args.subgroups, static_args.splits
        if not splits:
            return update(static_args, dynamic_args, grads, states, params, [extra] * len(params))

        def keyword(subgroup: Subgroup, value: Any) -> Any:
            is_alike = optree.tree_structure(value) == optree.tree_structure(params[subgroup.group])
            return _share(static_args, subgroup, value) if is_alike else value

        grads, states = split(static_args, grads), split_states(static_args, states)
        extras = [{name: keyword(x, value) for name, value in extra.items()} for x in subgroups]
        with shares_of(static_args, params) as shares:
            results = update(static_args, dynamic_args, grads, states, shares, extras)
        updates, states = (joined_states(static_args, x) for x in zip(*results, strict=True))
        for group, labels in splits.items():
            updates[group] = joined(labels, updates[group])
        return list(zip(updates, states, strict=True))

    return by_group
