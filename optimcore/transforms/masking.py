"""Transformations that reach only some of the parameters."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from optimcore import tree
from optimcore.arrays import pytrees
from optimcore.transforms import base, combining
from optimcore.tree import Tree, groups
from optimcore.tree.core import is_function

MaskOrFn: TypeAlias = Tree | Callable[[Tree], Tree]
"""A tree of booleans like the parameters or a prefix of them, or a function that returns one."""


class MaskedNode(NamedTuple):
    """An empty tree, in place of what a mask leaves out."""


class MaskedState(NamedTuple):
    """The inner rule's state, which holds nothing for the parameters that are left out."""

    inner_state: Any


@base.recorded
def masked(
    inner: base.GradientTransformation, mask: MaskOrFn, *, mask_compatible_extra_args: bool = False
) -> base.GradientTransformationExtraArgs:
    """Apply `inner` where `mask` is true. The other updates pass unchanged, rather than as zeros.

    Args:
        inner: The transformation.
        mask: A tree of booleans like the parameters, in which one boolean may stand for a whole
            subtree; or a function that makes one from the parameters' structure and shapes.
        mask_compatible_extra_args: Whether to mask the keywords of `update` too, where they have
            the structure of the updates.
    """
    inner = combining.wrapped("inner", inner)

    def flags_for(values: Tree) -> Tree:
        return mask(groups.completed(values)) if is_function(mask, values) else mask

    def init(params: Tree) -> MaskedState:
        chosen = _chosen(flags_for(params), params)
        with groups.narrowed(chosen):
            return MaskedState(inner.init(chosen))

    def update(
        updates: Tree, state: MaskedState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, MaskedState]:
        flags = flags_for(updates)
        if mask_compatible_extra_args:
            structure = pytrees.structure(updates)
            extra_args = {
                name: _chosen(flags, value) if pytrees.structure(value) == structure else value
                for name, value in extra_args.items()
            }
        chosen = _chosen(flags, updates)
        params = None if params is None else _chosen(flags, params)
        with groups.narrowed(chosen):
            changed, inner_state = inner.update(chosen, state.inner_state, params, **extra_args)
        merged = tree.map(lambda flag, new, old: new if flag else old, flags, changed, updates)
        return merged, MaskedState(inner_state)

    return base.GradientTransformationExtraArgs(init, update)


def _chosen(flags: Tree, values: Tree) -> Tree:
    def choose(flag: Any, value: Tree) -> Tree:
        if dataclasses.is_dataclass(flag):  # It would count as one true flag.
            raise ValueError(f"give the fields of a {type(flag).__name__} as a dict")
        return value if flag else MaskedNode()

    try:
        return tree.map(choose, flags, values)
    except ValueError as error:
        raise ValueError(
            f"mask must be a tree of booleans like the parameters, or a prefix of them: {error}"
        ) from None
