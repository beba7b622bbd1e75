"""Sort the parameters into kinds that a `per_leaf` rule cannot tell apart."""

import collections
import copy
from typing import Any

import numpy as np
import optree

from optimcore.fusion.plan.repeats import Indices
from optimcore.fusion.trace.graph import SHARED
from optimcore.fusion.trace.tracing import Input
from optimcore.optimizers.state.flat import KEYS_OF_OPTIONS, FlatState
from optimcore.optimizers.step import subgroups

_LEAST_REPEATS = 16
"""Fewer save less time than sorting them and expanding the plan takes."""


def by_kind(layout: FlatState, inputs: list[Input]) -> tuple[dict[int, Indices], FlatState] | None:
    """Return the positions of each kind by its first, and the state with only those first ones.

    Return `None` if few parameters are alike, or if the state is not laid out as `per_leaf`'s.
    """
    live = [position for position, spec in enumerate(layout.trained_specs) if spec]
    place = inputs[0].place
    if len(live) <= _LEAST_REPEATS or any(x.place is not place != x.place for x in inputs):
        return None
    parameters, static_args = layout.parameters, layout.function.static_args
    splits = static_args.splits
    whole = layout.whole(list(range(len(layout.kinds))))
    owners = layout.owners
    if any(owners[leaf] == SHARED for leaf in optree.tree_leaves(whole.rule)):
        return None
    names = (*KEYS_OF_OPTIONS, "recorded_norms")
    fields = {name: x for name in names if (x := getattr(whole, name)) is not None}
    try:
        fields["rule"] = [
            subgroups.joined(splits[group], state) if group in splits else state
            for group, state in enumerate(whole.rule)
        ]
        columns = {name: parameters.from_trees(trees) for name, trees in fields.items()}
    except (ValueError, TypeError):
        return None
    groups = enumerate(parameters.as_trees(parameters.group_of))
    labels = parameters.from_trees([splits.get(group, tree) for group, tree in groups])

    forms = collections.defaultdict(list)
    for spec in inputs:
        forms[spec.owner].append(spec[:2])
    others = layout.join(owners, owners, layout.others)  # Only the last are read.
    leaf_forms = [
        kind or (repr(x) if type(x) in (str, int) else id(x))
        for kind, x in zip(layout.kinds, others, strict=True)
    ]
    states = list(zip(*columns.values(), strict=True))
    kinds: dict[Any, list[int]] = collections.defaultdict(list)
    for position in live:
        leaves, structure = optree.tree_flatten(states[position])
        if any(owners[leaf] != position for leaf in leaves):
            return None
        form = *forms[position], *[leaf_forms[leaf] for leaf in leaves]
        kinds[parameters.group_of[position], labels[position], structure, form].append(position)
    if len(live) - len(kinds) < max(_LEAST_REPEATS, len(kinds)):
        return None

    members = {kind[0]: np.array(kind) for kind in kinds.values()}
    thinned = {
        name: parameters.as_trees([x if i in members else None for i, x in enumerate(column)])
        for name, column in columns.items()
    }
    shares = subgroups.split(static_args, thinned["rule"])
    thinned["rule"] = subgroups.joined_states(static_args, shares)
    few = copy.copy(layout)
    kept, few.structure = optree.tree_flatten(whole._replace(**thinned))
    if kept != [leaf for leaf, owner in enumerate(owners) if owner in members or owner == SHARED]:
        return None
    few.owners, few.kinds = [owners[i] for i in kept], [layout.kinds[i] for i in kept]
    few.others = [others[i] for i in kept if layout.kinds[i] is None]
    few.frozen = frozenset(range(len(layout.specs))).difference(members)
    return members, few
