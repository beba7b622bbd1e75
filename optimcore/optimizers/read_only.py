"""Containers that an optimizer hands out as copies, where an edit would be lost unnoticed."""

import operator
from typing import Any, ClassVar, NoReturn

import optree

from optimcore.tree import Tree

STATE_ADVICE = (
    "write into one of its arrays, as in array[...] = 0, or edit what state_dict() returns and "
    "pass that to load_state_dict()"
)


class ReadOnly:
    """Makes a list or a mapping refuse every edit, with its class's `refusal`."""

    refusal: ClassVar[str]

    def _refuse(self, *args: Any, **keywords: Any) -> NoReturn:
        raise TypeError(self.refusal)

    def __setitem__(self: Any, key: Any, value: Any) -> None:
        # `state["exp_avg"] *= 0.5` has taken effect by now, and only puts the array back.
        try:
            if self[key] is value:
                return
        except LookupError:
            pass
        self._refuse()

    __delitem__: Any = _refuse
    pop: Any = _refuse
    clear: Any = _refuse


class ReadOnlyMapping(ReadOnly):
    """For a mapping. Its copies are plain dicts."""

    update: Any = ReadOnly._refuse
    popitem: Any = ReadOnly._refuse
    __ior__: Any = ReadOnly._refuse

    def setdefault(self: Any, key: Any, default: Any = None) -> Any:
        """Return an entry that is there."""
        return self[key] if key in self else self._refuse()

    def __reduce__(self: Any) -> Any:
        return dict, (dict(self),)


class ReadOnlyList(ReadOnly, list[Any]):
    """Its copies are plain lists."""

    append = extend = insert = remove = sort = reverse = __iadd__ = __imul__ = ReadOnly._refuse

    def __reduce__(self) -> Any:
        return list, (list(self),)


class Loan:
    """A tree that is checked later, since tree functions take a subclass of `list` for a leaf."""

    def __init__(self, tree: Tree, refusal: str) -> None:
        self.tree, self._refusal = tree, refusal
        self._leaves, self._structure = optree.tree_flatten(tree)

    def check(self) -> None:
        """Raise if a container of the tree has been edited."""
        leaves, structure = optree.tree_flatten(self.tree)
        if structure != self._structure or not all(map(operator.is_, leaves, self._leaves)):
            raise ValueError(self._refusal)
