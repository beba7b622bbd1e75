"""Helpers for trees: arrays nested in dicts, lists and tuples. `None` is an empty tree."""

from collections.abc import Callable
from typing import Any, TypeAlias

import optree

from optimcore.memory import place_of
from optimcore.namespace import Array, Symbolic, astype, dtype_beside, is_number, library_of

__all__ = ["Tree", "cast_like", "leaves", "map", "zeros_like"]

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
    return list(optree.tree_leaves(tree, is_leaf))


def zeros_like(tree: Tree, dtype: Any = None) -> Tree:
    """Return a tree of zeros with the shapes and devices of `tree`, and its dtypes or `dtype`."""

    def zeros(leaf: Array) -> Array:
        if is_number(leaf):
            return 0.0
        wanted = leaf.dtype if dtype is None else dtype_beside(leaf, dtype)
        if isinstance(leaf, Symbolic):
            return library_of(leaf).zeros_like(leaf, dtype=wanted)
        # NumPy's `zeros` touches no memory until it is used; its `zeros_like` writes all of it.
        return place_of(leaf).zeros(leaf.shape, wanted)

    return map(zeros, tree)


def cast_like(tree: Tree, other_tree: Tree) -> Tree:
    """Return `tree` with the dtypes of `other_tree`. Leaves that have them are not copied."""
    return map(lambda x, like: x if is_number(like) else astype(x, like.dtype), tree, other_tree)
