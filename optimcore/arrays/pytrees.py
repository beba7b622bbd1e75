"""optree's walks, extended to the classes that are registered with JAX.

Those classes are mirrored in an optree namespace of our own, which no other user of optree sees.
Each walk first mirrors any new ones. Until a program loads JAX, the namespace is not used.
"""

import functools
import sys
import threading
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import optree

Structure: TypeAlias = optree.PyTreeSpec
IsLeaf: TypeAlias = Callable[[Any], bool] | None

_NAMESPACE = "optimcore.jax"
_BUILT_IN = (tuple, list, dict, type(None), OrderedDict, defaultdict)

_mirrored: set[type] = set()
_mirroring = threading.Lock()


def namespace() -> str:
    """Return the optree namespace in which all of JAX's nodes are nodes."""
    # JAX has no public list of its classes. It never drops one, so their number tells of news.
    if (jax_trees := sys.modules.get("jax._src.tree_util")) is None:
        return ""
    if len(getattr(jax_trees, "_registry", ())) != len(_mirrored):
        _mirror(jax_trees)
    return _NAMESPACE


def _mirror(jax_trees: Any) -> None:
    flatten = functools.partial(_one_level, jax_trees.default_registry)
    with _mirroring, warnings.catch_warnings():
        # optree warns of a named tuple that brings its own way to be flattened.
        warnings.filterwarnings("ignore", "PyTree type")
        for kind, entry in dict(jax_trees._registry).items():
            if kind not in _mirrored and kind not in _BUILT_IN:
                optree.register_pytree_node(kind, flatten, entry.from_iter, namespace=_NAMESPACE)
            _mirrored.add(kind)


def _one_level(registry: Any, node: Any) -> tuple[list[Any], Any, list[Any]]:
    keyed, static = registry.flatten_one_level_with_keys(node)
    keyed = list(keyed)
    return [child for _, child in keyed], static, [_entry(key) for key, _ in keyed]


def _entry(key: Any) -> Any:
    """Return the field's name, the key or the position within a step of one of JAX's paths."""
    return next((getattr(key, x) for x in ("name", "key", "idx") if hasattr(key, x)), key)


def is_node(value: Any) -> bool:
    """Whether the class of `value` is registered with JAX."""
    return bool(namespace()) and type(value) in _mirrored


def flatten(tree: Any, is_leaf: IsLeaf = None) -> tuple[list[Any], Structure]:
    """Return the leaves of `tree`, and its structure."""
    return optree.tree_flatten(tree, is_leaf, namespace=namespace())  # type: ignore[no-any-return]


def flatten_with_path(tree: Any) -> tuple[list[tuple[Any, ...]], list[Any], Structure]:
    """Return the paths of the leaves, the leaves, and the structure."""
    return optree.tree_flatten_with_path(tree, namespace=namespace())  # type: ignore[no-any-return]


def leaves(tree: Any, is_leaf: IsLeaf = None) -> list[Any]:
    """Return the leaves of `tree`."""
    return optree.tree_leaves(tree, is_leaf, namespace=namespace())  # type: ignore[no-any-return]


def iterate(tree: Any) -> Iterator[Any]:
    """Yield the leaves of `tree`, and walk no further than is asked."""
    return optree.tree_iter(tree, namespace=namespace())  # type: ignore[no-any-return]


def structure(tree: Any, is_leaf: IsLeaf = None) -> Structure:
    """Return the structure of `tree`."""
    return optree.tree_structure(tree, is_leaf, namespace=namespace())


def paths(tree: Any) -> list[tuple[Any, ...]]:
    """Return the keys and positions that lead to each leaf."""
    return optree.tree_paths(tree, namespace=namespace())  # type: ignore[no-any-return]


def map(function: Callable[..., Any], tree: Any, *rest: Any) -> Any:
    """Return `function` of the leaves of `tree`, and of the subtrees of `rest` in their places."""
    return optree.tree_map(function, tree, *rest, namespace=namespace())


def map_with_path(function: Callable[..., Any], tree: Any, *rest: Any) -> Any:
    """As `map`, with each leaf's path as the first argument."""
    return optree.tree_map_with_path(function, tree, *rest, namespace=namespace())
