"""Find and replace the parts of an optimizer's state."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import optree

from optimcore.arrays import pytrees
from optimcore.tree.core import AnyTree, Tree, map


@dataclass(frozen=True)
class NamedTupleKey:
    """A step in a path: the field `name` of a named tuple whose class is called `tuple_name`."""

    tuple_name: str
    name: str

    def __str__(self) -> str:
        return f"{self.tuple_name}.{self.name}"


@dataclass(frozen=True)
class DictKey:
    """A step in a path: the entry `key` of a dict."""

    key: Any

    def __str__(self) -> str:
        return f"[{self.key!r}]"


@dataclass(frozen=True)
class SequenceKey:
    """A step in a path: the item `idx` of a list, a tuple or any other node."""

    idx: int

    def __str__(self) -> str:
        return f"[{self.idx}]"


Path: TypeAlias = tuple[NamedTupleKey | DictKey | SequenceKey, ...]
Filter: TypeAlias = Callable[[Path, Any], bool]


def map_params(
    initable: Any,
    f: Callable[..., Any],
    state: Tree,
    /,
    *rest: Tree,
    transform_non_params: Callable[[Any], Any] | None = None,
    is_leaf: Callable[[Any], bool] | None = None,
) -> Tree:
    """Apply `f` to the parts of `state` that mirror the parameters, such as Adam's moments.

    Args:
        initable: The transformation that made `state`, or its `init`. It is run on an empty
            stand-in for the parameters, so functions for masks and labels must use `map`.
        f: A function of a leaf of the state, and of the leaves of `rest` in that place.
        state: The state.
        *rest: Trees like the parameters.
        transform_non_params: A function for the other leaves, such as counts.
        is_leaf: As for `map`. To pair `rest` with a masked state, let it accept a `MaskedNode`.
    """
    markers = getattr(initable, "init", initable)(AnyTree())

    def mapped(marker: Any, part: Any) -> Any:
        if type(marker) is AnyTree:
            return map(f, part, *rest, is_leaf=is_leaf)
        return part if transform_non_params is None else map(transform_non_params, part)

    # State that is made from all the parameters together, as under `flatten`, is `None` here.
    return map(mapped, markers, state, is_leaf=lambda node: node is None or type(node) is AnyTree)


def get_all_with_path(
    tree: Tree, key: Any, filtering: Filter | None = None
) -> list[tuple[Path, Any]]:
    """Return `(path, value)` for everything in `tree` that is called `key`, the outer ones first.

    Args:
        tree: A tree, such as a state.
        key: A key of a dict, a field of a named tuple, or the name of a named tuple's class.
        filtering: `filtering(path, value)` says whether a match counts. A step of a path has
            `.tuple_name` and `.name` for a named tuple, `.key` for a dict, and otherwise `.idx`.
    """
    found = [
        (path, node)
        for path, node in _walk((), tree)
        if key in _names(path, node) and (filtering is None or filtering(path, node))
    ]
    return sorted(found, key=lambda match: len(match[0]))


def get(tree: Tree, key: Any, default: Any = None, filtering: Filter | None = None) -> Any:
    """Return the one value in `tree` that is called `key`, or `default` if there is none.

    `key` and `filtering` are as for `get_all_with_path`.

    Raises:
        KeyError: There are several.
    """
    found = get_all_with_path(tree, key, filtering)
    if len(found) > 1:
        places = ", ".join("/".join(str(step) for step in path) for path, _ in found)
        raise KeyError(f"found multiple values for {key!r}, at {places}; choose with filtering")
    return found[0][1] if found else default


def set(tree: Tree, filtering: Filter | None = None, /, **kwargs: Any) -> Tree:
    """Return a copy of `tree` with new values for everything that has one of the given names.

    The names and `filtering` are as for `get_all_with_path`.

    Raises:
        KeyError: Nothing has one of the names.
    """
    for key in kwargs:
        if not get_all_with_path(tree, key, filtering):
            passing = "" if filtering is None else " that pass the filter"
            raise KeyError(f"found no values called {key!r}{passing}")

    def replaced(path: Path, node: Any) -> Any:
        for name in _names(path, node):
            if name in kwargs and (filtering is None or filtering(path, node)):
                return kwargs[name]
        children, structure = _children(path, node)
        return structure.unflatten([replaced(*child) for child in children]) if children else node

    return replaced((), tree)


def _names(path: Path, node: Any) -> list[Any]:
    """Return what `node` is called: by its parent, and by its class."""
    names = [type(node).__name__] if optree.is_namedtuple_instance(node) else []
    match path:
        case (*_, NamedTupleKey(name=name) | DictKey(key=name)):
            return [name, *names]
    return names


def _children(path: Path, node: Any) -> tuple[list[tuple[Path, Any]], pytrees.Structure]:
    children, structure = pytrees.flatten(node, is_leaf=lambda each: each is not node)
    steps: list[Any]
    if structure.kind == optree.PyTreeKind.NAMEDTUPLE:
        steps = [NamedTupleKey(type(node).__name__, field) for field in node._fields]
    elif isinstance(node, dict):
        steps = [DictKey(key) for key in structure.entries()]
    else:
        steps = [SequenceKey(index) for index in range(structure.num_children)]
    return [((*path, step), child) for step, child in zip(steps, children, strict=False)], structure


def _walk(path: Path, node: Any) -> Iterator[tuple[Path, Any]]:
    yield path, node
    for child in _children(path, node)[0]:
        yield from _walk(*child)
