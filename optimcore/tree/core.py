"""What a tree is, and how it is walked."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import optree

from optimcore.arrays import pytrees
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
    namespace = pytrees.namespace()
    try:
        return optree.tree_map(function, tree, *rest, is_leaf=is_leaf, namespace=namespace)
    except ValueError:
        if any(type(each) is AnyTree for each in (tree, *rest)):
            return AnyTree()
        # A read-only dict, such as a parameter's state, matches a plain one once it is rebuilt.
        given = (tree, *rest)
        plain = pytrees.map(lambda x: x, given)
        if pytrees.structure(plain) == pytrees.structure(given):
            for other in rest:
                flatten_up_to(pytrees.structure(tree, is_leaf), other)
            raise
    return map(function, *plain, is_leaf=is_leaf)


def made_for(values: Tree, given: Tree | Callable[[Tree], Tree]) -> Tree:
    """Return `given`, a tree such as a mask; or, if it is a function, its result for `values`."""
    return given(values) if is_function(given, values) else given


def is_function(given: Any, values: Tree) -> bool:
    """Whether `given` makes a tree for `values`. A mask that is a model is callable too."""
    if not callable(given) or type(given) is type(values):
        return False
    # `Optimizer` reads a dataclass as a dict, so there the types differ.
    flags = leaves(given) if dataclasses.is_dataclass(given) else []
    return not flags or not all(type(flag) in (bool, str) for flag in flags)


def map_present(function: Callable[..., Any], tree: Tree, *rest: Tree) -> Tree:
    """Like `map`, but a `None` in `tree` gives `None`, whatever `rest` has in that place."""
    try:
        return map(function, tree, *rest)  # Asking each node first would slow the usual case.
    except ValueError:
        if not any(x is None for x in leaves(tree, lambda x: x is None)):
            raise
    return map(
        lambda x, *others: None if x is None else function(x, *others),
        tree,
        *rest,
        is_leaf=lambda x: x is None,
    )


def leaves(tree: Tree, is_leaf: Callable[[Any], bool] | None = None) -> list[Any]:
    """Return the leaves of `tree`, with the keys of dicts in sorted order."""
    return pytrees.leaves(tree, is_leaf)
