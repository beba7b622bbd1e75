"""The forms that `params` and `grads` may take, as trees, and the paths in them."""

from collections.abc import Iterable, Mapping
from typing import Any

import optree

from optimcore.arrays.namespace import is_array
from optimcore.params.frameworks import is_parameter, named_parameters
from optimcore.tree import Tree

Path = tuple[Any, ...]


def split_groups(params: Any) -> tuple[list[Tree], list[dict[str, Any]] | None]:
    """Return the tree of each group, and the groups' other keys if `params` was in groups."""
    tree = as_tree(params)
    if not (isinstance(tree, list | tuple) and tree and all(map(_is_group, tree))):
        return [tree], None
    options = [{key: value for key, value in group.items() if key != "params"} for group in tree]
    return [as_tree(group["params"]) for group in tree], options


def _is_group(value: Any) -> bool:
    return isinstance(value, Mapping) and "params" in value


def as_tree(params: Any) -> Tree:
    """Turn a model, an iterable or `(name, parameter)` pairs into a tree."""
    tree = _outermost_as_tree(params)
    if all(_model_in(leaf) is leaf for leaf in optree.tree_leaves(tree)):
        return tree  # The caller's own container, from which plain arrays are read at each step.
    return optree.tree_map(_model_in, tree)


def _model_in(leaf: Any) -> Tree:
    named = None if is_array(leaf) or is_parameter(leaf) else named_parameters(leaf)
    return leaf if named is None else named


def _outermost_as_tree(params: Any) -> Tree:
    if is_parameter(params) or is_array(params):
        return params
    if isinstance(params, set | frozenset):
        raise TypeError(
            "params is a set, whose order changes from run to run; use a list or a dict"
        )
    if not isinstance(params, dict | list | tuple):
        if (named := named_parameters(params)) is not None:
            return named
        if isinstance(params, Mapping):
            return dict(params)
        if not isinstance(params, Iterable) or isinstance(params, str | bytes):
            return params
        params = list(params)
    if isinstance(params, dict) or not params or not all(map(_is_pair, params)):
        return params
    named = {}
    for name, parameter in params:
        if named.setdefault(name, parameter) is not parameter:
            raise ValueError(f"two parameters are named {name!r}; give each a name of its own")
    return named


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2 and isinstance(value[0], str)


def path_of(accessor: optree.PyTreeAccessor) -> Path:
    """Return the keys, positions and field names that lead to a leaf."""
    return tuple([getattr(entry, "field", entry.entry) for entry in accessor])


def dotted(path: Path) -> str:
    """Write a path as a name."""
    return ".".join(map(str, path))


def match(structure: optree.PyTreeSpec, tree: Tree, what: str, path: Path) -> list[Any]:
    """Flatten leniently (a list for a tuple, `None` for a whole subtree), or say what differs."""
    if structure.is_leaf():
        return [tree]
    if tree is None or not structure.num_leaves:
        return [None] * structure.num_leaves
    keys = structure.entries()
    if issubclass(structure.type, dict):
        expected = f"a dict with the keys {keys}"
        matches = isinstance(tree, Mapping) and set(tree) == set(keys)
    else:
        expected = f"a list or tuple of {len(keys)}"
        matches = isinstance(tree, list | tuple) and len(tree) == len(keys)
    if not matches:
        where = f" at {dotted(path)!r}" if path else ""
        raise ValueError(
            f"{what} must have the structure that params was given in: expected {expected}{where}, "
            f"found {sketch(tree)}. Use None for a missing gradient."
        )
    return [
        leaf
        for key, child in zip(keys, structure.children(), strict=True)
        for leaf in match(child, tree[key], what, (*path, key))
    ]


def sketch(tree: Tree) -> str:
    """Describe the outermost level of a tree."""
    if isinstance(tree, Mapping):
        return f"a dict with the keys {list(tree)}"
    if isinstance(tree, list | tuple):
        return f"a {type(tree).__name__} of {len(tree)}"
    return "an array" if is_array(tree) else f"a {type(tree).__name__}"
