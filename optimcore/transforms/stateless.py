"""Rules that are one function of the updates, and remember nothing."""

from collections.abc import Callable

from optimcore import tree
from optimcore.arrays.namespace import Array, at_least_float32
from optimcore.arrays.wording import brief
from optimcore.transforms import base
from optimcore.tree import Tree


@base.recorded
def stateless(f: Callable[[Tree, Tree], Tree]) -> base.GradientTransformation:
    """Make a rule of a function of trees: `u = f(g, p)`.

    `f` must be pure. It gets `None` for `p` if no parameters are given, and 16-bit arrays as
    float32.
    """
    _check_function(f)
    return base.without_state(lambda g, p: f(*tree.map(at_least_float32, (g, p))))


@base.recorded
def stateless_with_tree_map(f: Callable[[Array, Array], Array]) -> base.GradientTransformation:
    """Make a rule of a function of arrays: `u = f(g, p)` for each leaf.

    As for `stateless`, `f` must be pure, and gets `None` for `p` if no parameters are given, and
    16-bit arrays as float32.
    """
    _check_function(f)

    def mapped(updates: Tree, params: Tree) -> Tree:
        if params is None:
            return tree.map(lambda g: f(g, None), updates)
        return tree.map(f, updates, params)

    return stateless(mapped)


@base.recorded
def set_to_zero() -> base.GradientTransformation:
    """Drop the updates, whatever they are: `u = 0`. Under `partition`, this freezes parameters."""
    return base.without_state(lambda updates, params: tree.zeros_like(updates))


def _check_function(f: object) -> None:
    if not callable(f):
        raise TypeError(f"f must be a function of the updates and the parameters, not {brief(f)}")
