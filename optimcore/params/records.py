"""Plain dataclasses as parameters. One stands for a dict of the fields that hold weights."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import optree

from optimcore.arrays.namespace import is_array
from optimcore.params.frameworks import is_parameter
from optimcore.params.nesting import MOST_LEVELS
from optimcore.transforms.mistakes import is_model
from optimcore.tree import Tree


def is_record(value: Any) -> bool:
    """Whether `value` is an instance of a dataclass, and no parameter itself."""
    return hasattr(type(value), "__dataclass_fields__") and not is_parameter(value)


def holds_records(tree: Tree) -> bool:
    """Whether any leaf of `tree` is read as a dataclass."""
    return any(is_record(leaf) and not is_model(leaf) for leaf in optree.tree_leaves(tree))


def fields_of(value: Any) -> dict[str, Any]:
    """Return all fields of a dataclass. Anything else has none."""
    fields = dataclasses.fields(value) if is_record(value) else ()
    return {field.name: getattr(value, field.name, None) for field in fields}


def part_of(value: Any, key: Any) -> Any:
    """Return a field or an item of `value`, or `None`."""
    if isinstance(value, Mapping):
        return value.get(key)
    if isinstance(value, list | tuple):
        return value[key] if type(key) is int and key < len(value) else None
    return getattr(value, str(key), None)


def weights_of(value: Any, above: tuple[int, ...] = ()) -> Tree:
    """Return the arrays, parameters and models in `value` as a tree, or `None` if it has none."""
    if isinstance(value, int | float | str | np.generic | type | None) or id(value) in above:
        return None
    if is_array(value) or is_parameter(value) or is_model(value):
        return value
    if len(above) >= MOST_LEVELS:
        raise ValueError(f"params is nested more than {MOST_LEVELS} levels deep; flatten it")
    above = (*above, id(value))
    if is_record(value):
        fields = {name: weights_of(x, above) for name, x in fields_of(value).items()}
        return {name: x for name, x in fields.items() if x is not None} or None
    if isinstance(value, Mapping):
        tree = {key: weights_of(x, above) for key, x in value.items()}
    elif not optree.tree_is_leaf(value):
        tree = optree.tree_map(
            lambda x: weights_of(x, above), value, is_leaf=lambda x: x is not value
        )
    else:
        # Parameters that cannot be reached are kept to be refused, and not left untrained.
        inside = (
            value if isinstance(value, set | frozenset) else getattr(value, "__dict__", {}).values()
        )
        return value if any(map(is_parameter, inside)) else None
    return tree if optree.tree_leaves(tree) else None
