"""Say where two trees differ. optree's own errors print both trees whole."""

from collections.abc import Mapping
from typing import Any

import optree

from optimcore.arrays import pytrees
from optimcore.arrays.namespace import is_array
from optimcore.arrays.wording import missing_and_extra, shortened, some


def sketch(tree: Any) -> str:
    """Describe the outermost level of a tree."""
    if isinstance(tree, Mapping):
        kind = "dict" if isinstance(tree, dict) else type(tree).__name__
        return f"a {kind} with the keys {some(tree)}"
    if isinstance(tree, list | tuple):
        return f"a {type(tree).__name__} of {len(tree)}"
    if tree is None:
        return "None"
    return "an array" if is_array(tree) else f"a {type(tree).__name__}"


def at(path: tuple[Any, ...]) -> str:
    """Say where `path` leads, unless that is the root."""
    return f" at {shortened('.'.join(map(str, path)))!r}" if path else ""


def difference(structure: pytrees.Structure, tree: Any, path: tuple[Any, ...] = ()) -> str | None:
    """Describe the first place where `structure` is no prefix of `tree`, if there is one."""
    if structure.is_leaf():
        return None
    children, leaf = structure.children(), optree.treespec_leaf()
    outermost = structure.unflatten([leaf] * structure.num_leaves)
    level = pytrees.structure(outermost, lambda x: x is not outermost)
    if isinstance(outermost, dict) and isinstance(tree, dict):
        if keys := missing_and_extra(outermost, tree):
            return f"the dict{at(path)} {keys}"
        subtrees = [tree[key] for key in structure.entries()]
    elif level == pytrees.structure(tree, lambda x: x is not tree):
        subtrees = pytrees.leaves(tree, lambda x: x is not tree)
    elif type(outermost) is type(tree) and not isinstance(tree, Mapping | list | tuple):
        return f"the {type(tree).__name__}{at(path)} has other static fields, or other children"
    else:
        return f"expected {sketch(outermost)}{at(path)}, found {sketch(tree)}"
    keys_and_children = zip(
        getattr(outermost, "_fields", structure.entries()), children, strict=True
    )
    for (key, child), subtree in zip(keys_and_children, subtrees, strict=True):
        if found := difference(child, subtree, (*path, key)):
            return found
    return None


def flatten_up_to(structure: pytrees.Structure, tree: Any) -> list[Any]:
    """Return the subtrees of `tree` that are at the leaves of `structure`."""
    try:
        return list(structure.flatten_up_to(tree))
    except ValueError as error:
        found = difference(structure, tree) or shortened(str(error))
        raise ValueError(f"the trees must have one structure, but differ: {found}") from None
