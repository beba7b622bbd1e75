"""Which gradients are missing, for the rules that must know.

`Optimizer` gives a rule zeros for a missing gradient, and discards the update and the state that
it computes for that parameter. That is wrong for a rule that holds gradients back for later, or
that ties one parameter to another. Outside `Optimizer`, nothing is missing.
"""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

from optimcore import tree
from optimcore.arrays.namespace import Array, Scalar, array_namespace
from optimcore.tree import Tree
from optimcore.tree.norms import in_pairs


class Presence:
    """Whether each parameter takes part in a step.

    Attributes:
        flags: By the `id` of each array that the rule is given as a parameter.
        lazy: The `id`s of those of which only some rows take part.
        kept: By `id`, new leaves of the state that are stored even if their parameter rests.
        joined: By the `id` of a vector of several parameters, what `still_owed` does for it.
    """

    def __init__(self, params: list[Array], present: list[Any], lazy: Iterable[int] = ()) -> None:
        pairs = zip(params, present, strict=True)
        self.flags = {id(param): flag for param, flag in pairs if param is not None}
        self.lazy = {id(params[position]) for position in lazy}
        self.kept: dict[int, Array] = {}
        self.joined: dict[int, tuple[Array, Callable[[Array], None]]] = {}
        self._given = list(self.flags.values())
        self._is_complete: bool | None = False if self.lazy else None

    def is_complete(self) -> bool:
        """Whether no gradient is missing. In a fused step this is a guard."""
        if self._is_complete is None:
            self._is_complete = bool(in_pairs(array_namespace().logical_and, self._given, True))
        return self._is_complete

    def refuse_lazy(self, params: Tree, reason: str) -> None:
        """Raise if some rows of `params` rest, since a rule has `reason` to move them."""
        if self.lazy and (params is None or self.lazy.intersection(map(id, tree.leaves(params)))):
            raise ValueError(
                f"lazy cannot be honoured, because the rule {reason}; nothing was changed. Leave "
                "lazy out."
            )

    def of(self, param: Array) -> Scalar:
        """Return whether `param` takes part."""
        return self.flags.get(id(param), True)


presence = ContextVar[Presence | None]("presence", default=None)


def gaps() -> Presence | None:
    """Return which parameters take part in this step, or `None` if all do."""
    found = presence.get()
    return None if found is None or found.is_complete() else found


def still_owed(params: Tree, owed: Tree) -> None:
    """Let each parameter whose leaf of `owed` is not all zeros take part, with a gradient of 0."""
    if (found := gaps()) is None:
        return
    found.refuse_lazy(params, "holds updates back for a later step")
    if params is None:
        return

    def include(param: Array, amount: Array) -> None:
        xp = array_namespace(amount)
        if id(param) in found.joined:
            found.joined[id(param)][1](amount)
        elif found.of(param) is not True:
            found.flags[id(param)] = xp.logical_or(found.of(param), xp.any(amount != 0))

    tree.map(include, params, owed)
