"""What a tree is, and how it is walked."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import optree

from optimcore.tree.differences import flatten_up_to

Tree: TypeAlias = Any


class AnyTree(NamedTuple):
    """Stands for a tree of unknown structure. Whatever is mapped over it gives it back."""


def map(
    function: Callable[..., Any],
    tree: Tree,
    *rest: Tree,
    is_leaf: Callable[[Any], bool] | None = None,
) -> Tree:
    """Return a tree like `tree`, of `function` applied to its leaves and to those of `rest`."""
    try:
        return optree.tree_map(function, tree, *rest, is_leaf=is_leaf)
    except ValueError:
        if any(type(each) is AnyTree for each in (tree, *rest)):
            return AnyTree()
        # A read-only dict, such as a parameter's state, matches a plain one once it is rebuilt.
        given = (tree, *rest)
        plain = optree.tree_map(lambda x: x, given)
        if optree.tree_structure(plain) == optree.tree_structure(given):
            for other in rest:
                flatten_up_to(optree.tree_structure(tree, is_leaf), other)
            raise
    return map(function, *plain, is_leaf=is_leaf)


def map_present(function: Callable[..., Any], tree: Tree, *rest: Tree) -> Tree:
    """Like `map`, but a `None` in `tree` gives `None`, whatever `rest` has in that place."""
    return map(
        lambda x, *others: None if x is None else function(x, *others),
        tree,
        *rest,
        is_leaf=lambda x: x is None,
    )


def leaves(tree: Tree, is_leaf: Callable[[Any], bool] | None = None) -> list[Any]:
    """Return the leaves of `tree`, with the keys of dicts in sorted order."""
    return list(optree.tree_leaves(tree, is_leaf))
