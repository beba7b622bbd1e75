"""Find out which parameter each leaf of a rule's state belongs to."""

from collections.abc import Callable
from typing import Any, NamedTuple

import optree

from optimcore.arrays.context import setting
from optimcore.fusion.trace.graph import SHARED
from optimcore.params.forms import Path
from optimcore.tree import Tree, groups


class _Owner(NamedTuple):
    position: int


class _Marked:
    """A tree node around one parameter, which `tree.map` carries over to the state made from it."""

    def __init__(self, owner: _Owner, child: Any) -> None:
        self.owner, self.child = owner, child


optree.register_pytree_node(
    _Marked,
    lambda node: ((node.child,), node.owner, (node.owner,)),
    lambda owner, children: _Marked(owner, *children),
    # Rules map over trees without naming a namespace.
    namespace=vars(optree.registry)["__GLOBAL_NAMESPACE"],
)


def _unmarked(tree: Tree) -> Tree:
    return optree.tree_map(
        lambda x: x.child if type(x) is _Marked else x, tree, is_leaf=lambda x: type(x) is _Marked
    )


def find_owners(init: Callable[[list[Any]], Any], arrays: list[Any]) -> dict[Path, int]:
    """Return the owner of each leaf of the state, as far as `init` shows it."""
    marked = [None if x is None else _Marked(_Owner(i), x) for i, x in enumerate(arrays)]
    try:
        with setting(groups.unmarked, _unmarked):
            state: Any = init(marked)
    except Exception:  # It reads the arrays without tree.map; the paths will have to tell.
        return {}
    owners = {}
    for path in optree.tree_paths(state):
        for depth, entry in enumerate(path):
            if type(entry) is _Owner:
                owners[path[:depth] + path[depth + 1 :]] = entry.position
                break
        else:
            owners[path] = SHARED
    return owners
