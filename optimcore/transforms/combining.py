"""Transformations made of other transformations."""

from __future__ import annotations  # Else each call of `chain` evaluates those of its closures.

import functools
import inspect
from collections import OrderedDict
from contextvars import ContextVar
from types import FunctionType
from typing import Any

from optimcore import tree
from optimcore.arrays import memory, pytrees, randomness
from optimcore.arrays.context import setting
from optimcore.arrays.namespace import is_array
from optimcore.arrays.wording import brief
from optimcore.transforms import base, missing, mistakes
from optimcore.tree import Tree, groups
from optimcore.tree.differences import flatten_up_to

init_is_plain = ContextVar("init_is_plain", default=False)
"""Whether `init` is known to be pure, and to get nothing but arrays from the weights' values."""


def wrapped(name: str, inner: Any) -> base.GradientTransformationExtraArgs:
    """Check that the argument `name` is a transformation, and let it be called with keywords."""
    if isinstance(inner, base.GradientTransformationExtraArgs):
        return inner
    if not (hasattr(inner, "init") and hasattr(inner, "update")) or mistakes.needs_instance(inner):
        raise mistakes.not_a_rule(f"{name} must be a transformation", inner)
    return base.with_extra_args_support(inner)


@base.recorded
def chain(*args: base.GradientTransformation) -> base.GradientTransformationExtraArgs:
    """Apply transformations in order, each to the updates of the one before.

    The chain's state is the tuple of their states.
    """
    links = [wrapped(f"argument {position} of chain", link) for position, link in enumerate(args)]

    def init(params: Tree) -> tuple[Any, ...]:
        return tuple(link.init(params) for link in links)

    def update(
        updates: Tree, state: tuple[Any, ...], params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, tuple[Any, ...]]:
        if len(state) != len(links):
            raise ValueError(
                f"this chain has {len(links)} transformations but got {len(state)} states; "
                "pass the state that its own init or update returned"
            )
        new_state = []
        for link, link_state in zip(links, state, strict=True):
            updates, link_state = link.update(updates, link_state, params, **extra_args)
            new_state.append(link_state)
        return updates, tuple(new_state)

    return base.GradientTransformationExtraArgs(init, update)


@base.recorded
def named_chain(
    *args: tuple[str, base.GradientTransformation],
) -> base.GradientTransformationExtraArgs:
    """Apply transformations in order, as `chain` does, and keep their states by name.

    Each argument is a pair of a name and a transformation. The state is an ordered dict.
    """
    links: dict[str, base.GradientTransformation] = {}
    for position, pair in enumerate(args):
        if hasattr(pair, "init") or not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(
                f"argument {position} of named_chain must be a pair (name, transformation), "
                f"not {brief(pair)}"
            )
        name, link = pair
        if name in links:
            raise ValueError(f"the names in named_chain must differ, but {name!r} comes twice")
        links[name] = wrapped(f"{name!r} in named_chain", link)
    in_order = chain(*links.values())

    def init(params: Tree) -> dict[str, Any]:
        return OrderedDict(zip(links, in_order.init(params), strict=True))

    def update(
        updates: Tree, state: dict[str, Any], params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, dict[str, Any]]:
        states = tuple(state[name] for name in links)
        updates, states = in_order.update(updates, states, params, **extra_args)
        return updates, OrderedDict(zip(links, states, strict=True))

    return base.GradientTransformationExtraArgs(init, update)


@base.recorded
def per_leaf(inner: base.GradientTransformation) -> base.GradientTransformationExtraArgs:
    """Run `inner` on each array by itself, so that each has its own counts, norms and noise.

    Args:
        inner: Gets one bare array at a time. The state is a tree like the parameters, with a state
            of `inner` in place of each.
    """
    inner = wrapped("inner", inner)

    def init(params: Tree) -> Tree:
        by_kind: dict[Any, Any] = {}

        def once_a_kind(param: Any) -> Any:
            kind = param.shape, param.dtype, memory.place_of(param)
            if (state := by_kind.get(kind)) is None:
                state = inner.init(param)
                if all(map(memory.is_broadcast_zeros, filter(is_array, tree.leaves(state)))):
                    by_kind[kind] = state
            return state

        with groups.narrowed(None):
            return tree.map(once_a_kind if init_is_plain.get() else inner.init, params)

    def update(
        updates: Tree, state: Tree, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, Tree]:
        leaves, structure = pytrees.flatten(updates)
        leaf_states = flatten_up_to(structure, state)
        leaf_params = [None] * len(leaves) if params is None else flatten_up_to(structure, params)
        results, position = [], randomness.first_position
        # All state here is one parameter's own, so discarding it is right for any rule.
        with (
            groups.narrowed(None),
            setting(missing.presence, None),
            setting(position, position.get()),
        ):
            for arguments in zip(leaves, leaf_states, leaf_params, strict=True):
                results.append(inner.update(*arguments, **extra_args))
                position.set(position.get() + 1)
        return (
            structure.unflatten([leaf for leaf, _ in results]),
            structure.unflatten([leaf_state for _, leaf_state in results]),
        )

    return base.GradientTransformationExtraArgs(init, update)


def is_per_leaf(tx: base.GradientTransformation) -> bool:
    """Whether `per_leaf` made the `update` of `tx`, with nothing around it."""
    update: Any = tx.update
    if issubclass(type(update), functools.partial) and not update.args:
        update = update.func
    made = inspect.unwrap(per_leaf).__code__.co_consts
    return type(update) is FunctionType and any(update.__code__ is code for code in made)
