"""Arrays of a model that are not trained, such as batch-norm statistics.

An optimizer keeps a list of trees, one a group. A leaf is an array, an object with `.data`, or a
model, which stands for the entries of its `state_dict()` that are not parameters.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import optree

from optimcore.arrays import tensors
from optimcore.arrays.memory import extent, is_writable
from optimcore.arrays.namespace import is_array
from optimcore.params import frameworks, records
from optimcore.params.forms import Path, dotted, path_of
from optimcore.params.param import Param
from optimcore.tree import Tree


class Buffer(NamedTuple):
    """One buffer as it is now.

    Attributes:
        value: Its array, or whatever else a model keeps.
        held: What the tree or the model's `state_dict()` has for it, which may be a wrapper.
        model: The model that restores it, or `None` if it is written in place.
        key: Its key in that model's `state_dict()`.
    """

    value: Any
    held: Any
    model: Any = None
    key: Any = None


def find(params: Any, buffers: Any) -> list[Tree]:
    """Return what an optimizer keeps in order to save and load them."""
    if buffers is None:
        is_grouped = isinstance(params, list | tuple) and all(
            isinstance(group, Mapping) and "params" in group for group in params
        )
        return [_models_in(x) for x in ([g["params"] for g in params] if is_grouped else [params])]
    if isinstance(buffers, Iterator):
        buffers = list(buffers)
    if isinstance(buffers, list) and all(_is_pair(item) for item in buffers):
        if len(dict(buffers)) < len(buffers):
            raise ValueError("two buffers have the same name; give each a name of its own")
        buffers = dict(buffers)
    for path, leaf in _leaves(buffers):
        if not _is_model(leaf):
            _checked(dotted(path), leaf)
    return [buffers]


def by_name(trees: list[Tree] | None) -> dict[str, Buffer]:
    """Read the buffers. As a parameter's, a name that is taken gets its group's number."""
    found: dict[str, Buffer] = {}
    for group, tree in enumerate(trees or ()):
        for path, leaf in _leaves(tree):
            path = tuple(key for key in path if key != "")
            entries = _of_model(leaf) if _is_model(leaf) else [_checked(dotted(path), leaf)]
            for buffer in entries:
                name = dotted(path if buffer.model is None else (*path, buffer.key)) or "0"
                while name in found:
                    name = f"{group}.{name}"
                found[name] = buffer
    return found


def _is_pair(value: Any) -> bool:
    return type(value) is tuple and len(value) == 2 and isinstance(value[0], str)


def _is_model(value: Any) -> bool:
    return (
        not is_array(value)
        and callable(getattr(value, "state_dict", None))
        and callable(getattr(value, "load_state_dict", None))
    )


def _leaves(tree: Tree) -> Iterator[tuple[Path, Any]]:
    accessors, leaves, _ = optree.tree_flatten_with_accessor(tree, _is_model)
    for path, leaf in zip(map(path_of, accessors), leaves, strict=True):
        if isinstance(leaf, Mapping) and not _is_model(leaf):
            yield from (((*path, *rest), inner) for rest, inner in _leaves(dict(leaf)))
        elif records.holds_records(leaf) and not _is_model(leaf):
            yield from (((*path, *rest), x) for rest, x in _leaves(records.weights_of(leaf)))
        else:
            yield path, leaf


def _models_in(params: Any) -> dict[str, Any]:
    try:
        if all(type(x) in (np.ndarray, Param) for x in optree.tree_leaves(params, _is_model)):
            return {}  # Their paths are slow to make.
        return {dotted(path): leaf for path, leaf in _leaves(params) if _is_model(leaf)}
    except RecursionError:
        return {}  # The check of the parameters says what is wrong with them.


def _checked(name: str, leaf: Any) -> Buffer:
    array = frameworks.unwrapped(leaf)
    if not is_array(array) or (array is leaf and not is_writable(array)):
        kind = "a read-only array" if is_array(array) else f"a {type(leaf).__name__}"
        raise TypeError(
            f"buffer {name!r} is {kind}, which cannot be restored in place; pass a writable "
            "array, or wrap it in optimcore.Param"
        )
    return Buffer(array, leaf)


def _of_model(model: Any) -> list[Buffer]:
    named = frameworks.named_parameters(model) or {}
    parameters = {name: x for name, x in named.items() if not tensors.is_constant(x)}
    # A tied weight has a second name, and is known by its memory.
    arrays = [frameworks.unwrapped(parameter) for parameter in optree.tree_leaves(parameters)]
    memory = {
        extent(array) or id(array)
        for array in arrays
        if is_array(array) and not tensors.is_lazy(array)
    }
    entries = model.state_dict()
    if not isinstance(entries, Mapping):
        return []
    found = [
        Buffer(None if tensors.is_lazy(x) else frameworks.unwrapped(x), x, model, key)
        for key, x in entries.items()
    ]
    return [
        buffer
        for buffer in found
        if buffer.key not in parameters
        and not (is_array(buffer.value) and (extent(buffer.value) or id(buffer.value)) in memory)
    ]
