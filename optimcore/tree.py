"""Helpers for trees: arrays nested in dicts, lists and tuples. `None` is an empty tree."""

from collections.abc import Callable
from typing import Any, TypeAlias

import optree

__all__ = ["Tree", "leaves", "map"]

Tree: TypeAlias = Any


def map(
    function: Callable[..., Any],
    tree: Tree,
    *rest: Tree,
    is_leaf: Callable[[Any], bool] | None = None,
) -> Tree:
    """Return a tree like `tree`, of `function` applied to its leaves and to those of `rest`."""
    return optree.tree_map(function, tree, *rest, is_leaf=is_leaf)


def leaves(tree: Tree, is_leaf: Callable[[Any], bool] | None = None) -> list[Any]:
    """Return the leaves of `tree`, with the keys of dicts in sorted order."""
    return optree.tree_leaves(tree, is_leaf)
