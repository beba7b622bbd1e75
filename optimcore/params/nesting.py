"""The limit on how deeply the trees that a caller gives are nested."""

from collections.abc import Mapping
from typing import Any

import optree

MOST_LEVELS = 100
"""Models have about ten. Python's own limit on recursion is met from about 300."""


def check_nesting(tree: Any, what: str) -> None:
    """Refuse a tree that contains itself or is too deep. Each container is visited once."""
    _levels(tree, what, set(), {})


def _levels(node: Any, what: str, above: set[int], known: dict[int, tuple[int, Any]]) -> int:
    if isinstance(node, list | tuple):
        children: Any = node
    elif isinstance(node, Mapping):
        children = node.values()
    elif node is None or optree.tree_is_leaf(node):
        return 0
    else:
        children = optree.tree_flatten_one_level(node)[0]
    if id(node) in above:
        raise ValueError(f"{what} contains itself; take out the entry that leads back to it")
    if id(node) not in known and len(above) < MOST_LEVELS:
        above.add(id(node))
        below = max([_levels(child, what, above, known) for child in children], default=0)
        above.remove(id(node))
        known[id(node)] = 1 + below, node  # Keeping the node keeps its id from being used again.
    if id(node) not in known or len(above) + known[id(node)][0] > MOST_LEVELS:
        raise ValueError(f"{what} is nested more than {MOST_LEVELS} levels deep; flatten it")
    return known[id(node)][0]
