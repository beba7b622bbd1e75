"""The forms that `params` and `grads` may take, as trees, and the paths in them."""

import operator
from collections.abc import Container, Iterable, Mapping, Sized
from typing import Any

import optree

from optimcore.arrays.namespace import dtype_name, is_array
from optimcore.arrays.wording import missing_and_extra
from optimcore.params import records
from optimcore.params.frameworks import by_name, is_parameter, named_parameters
from optimcore.params.nesting import check_nesting
from optimcore.tree import Tree, differences

Path = tuple[Any, ...]


def split_groups(
    params: Any, arguments: Container[str] = ()
) -> tuple[list[Any], list[dict[str, Any]] | None]:
    """Return what each group holds, and the groups' other keys if `params` was in groups.

    `arguments` are the keys that the rule takes, whose values may be arrays.
    """
    params = _rereadable(params)
    groups = _outermost_as_tree(params)
    if not (isinstance(groups, list | tuple) and groups and all(map(_is_group, groups))):
        return [params], None
    sources = [_rereadable(group["params"]) for group in groups]
    options = [{key: value for key, value in group.items() if key != "params"} for group in groups]
    _refuse_strays(sources, options, arguments)
    return sources, options


def _rereadable(params: Any) -> Any:
    """Return `params`, or its items if reading them has used it up, as it does a generator."""
    if isinstance(params, Sized) or not isinstance(params, Iterable) or is_parameter(params):
        return params
    if is_array(params) or named_parameters(params) is not None:
        return params
    items = list(params)
    return params if items and len(list(params)) == len(items) else items


def _refuse_strays(
    sources: list[Any], options: list[dict[str, Any]], arguments: Container[str]
) -> None:
    """Refuse what looks like a parameter, and is under another key of a group than `"params"`."""
    trained = optree.tree_leaves(list(map(checked_tree, sources)))
    identities, are_objects = set(map(id, trained)), any(map(is_parameter, trained))
    for position, group in enumerate(options):
        for key in (key for key in group if key not in arguments):
            check_nesting(group[key], f"{key!r} of group {position}")
            for leaf in optree.tree_leaves(optree.tree_map(_expanded, group[key])):
                is_weight = is_parameter(leaf) or (not are_objects and _is_float_tensor(leaf))
                if is_weight and id(leaf) not in identities:
                    raise ValueError(
                        f"{key!r} of group {position} holds weights that would not be trained, as "
                        "a dict with the key 'params' in a list is a group; move them under "
                        "'params', or put your dicts in a dict rather than a list"
                    )


def _is_float_tensor(value: Any) -> bool:
    kinds = ("float", "bfloat", "complex")
    return is_array(value) and value.ndim > 0 and dtype_name(value.dtype).startswith(kinds)


def _is_group(value: Any) -> bool:
    return isinstance(value, Mapping) and "params" in value


def checked_tree(params: Any) -> Tree:
    """As `as_tree`, for what has not been seen before."""
    params = _rereadable(params)
    check_nesting(_outermost_as_tree(params), "params")
    return as_tree(params)


def as_tree(params: Any) -> Tree:
    """Turn a model, an iterable or `(name, parameter)` pairs into a tree. A tree is not copied."""
    tree = _outermost_as_tree(params)
    leaves, structure = optree.tree_flatten(tree)
    expanded = list(map(_expanded, leaves))
    return tree if all(map(operator.is_, expanded, leaves)) else structure.unflatten(expanded)


def _expanded(leaf: Any) -> Tree:
    """Return the tree of a model, a dataclass, or a mapping that optree does not look into."""
    if is_array(leaf) or is_parameter(leaf) or isinstance(leaf, type):
        return leaf
    if (named := named_parameters(leaf)) is not None:
        return named
    if records.is_record(leaf):
        return as_tree(records.weights_of(leaf) or {})
    return as_tree(dict(leaf)) if isinstance(leaf, Mapping) else leaf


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
    return by_name(params)


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2 and isinstance(value[0], str)


def path_of(accessor: optree.PyTreeAccessor) -> Path:
    """Return the keys, positions and field names that lead to a leaf."""
    return tuple([getattr(entry, "field", entry.entry) for entry in accessor])


def dotted(path: Path) -> str:
    """Write a path as a name."""
    return ".".join(map(str, path))


def match(
    structure: optree.PyTreeSpec, tree: Tree, what: str, path: Path = (), given: Any = None
) -> list[Any]:
    """Flatten leniently (a list for a tuple, `None` for a whole subtree), or say what differs.

    `given` is what `structure` was made from, if there are dataclasses in it.
    """
    if structure.is_leaf():
        return [tree]
    if tree is None or not structure.num_leaves:
        return [None] * structure.num_leaves
    keys, where = structure.entries(), differences.at(path)
    if issubclass(structure.type, dict):
        settings = {**records.fields_of(given), **records.fields_of(tree)}
        tree = records.fields_of(tree) or tree
        if not isinstance(tree, Mapping):
            problem = differences.difference(structure, tree, path)
        else:
            spare = {x for x in settings.keys() - keys if records.weights_of(tree.get(x)) is None}
            wrong = missing_and_extra(keys, (key for key in tree if key not in spare))
            problem = wrong and f"the dict{where} {wrong}"
    elif not issubclass(structure.type, list | tuple) and type(tree) is structure.type:
        return differences.flatten_up_to(structure, tree)
    elif isinstance(tree, list | tuple) and len(tree) == len(keys):
        problem = None
    else:
        found = differences.sketch(tree)
        problem = f"expected a list or tuple of {len(keys)}{where}, found {found}"
    if problem:
        raise ValueError(
            f"{what} must have the structure that params was given in: {problem}. Use None for a "
            "missing gradient."
        )
    return [
        leaf
        for key, child in zip(keys, structure.children(), strict=True)
        for leaf in match(child, tree[key], what, (*path, key), records.part_of(given, key))
    ]
