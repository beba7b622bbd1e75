"""Helpers for trees: arrays nested in dicts, lists and tuples. `None` is an empty tree."""

from collections.abc import Callable
from typing import Any, TypeAlias

import optree

from optimcore.namespace import Array, device_of, is_number, library_of

__all__ = ["Tree", "leaves", "map", "zeros_like"]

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


def zeros_like(tree: Tree, dtype: Any = None) -> Tree:
    """Return a tree of zeros with the shapes and devices of `tree`, and its dtypes or `dtype`."""

    def zeros(leaf: Array) -> Array:
        if is_number(leaf):
            return 0.0
        # NumPy's `zeros` touches no memory until it is used; its `zeros_like` writes all of it.
        return library_of(leaf).zeros(
            leaf.shape, dtype=leaf.dtype if dtype is None else dtype, device=device_of(leaf)
        )

    return map(zeros, tree)
