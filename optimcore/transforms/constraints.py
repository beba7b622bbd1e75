"""Updates that are altered to keep the parameters valid."""

from typing import NamedTuple

from optimcore import tree
from optimcore.arrays.namespace import Array, Scalar, array_namespace, at_least_float32, is_number
from optimcore.transforms import base
from optimcore.tree import Tree

NonNegativeParamsState = base.EmptyState


@base.marked(handles_nonfinite=True)
class ZeroNansState(NamedTuple):
    """For each parameter, whether its last update held a NaN."""

    found_nan: Tree


@base.recorded
def keep_params_nonnegative() -> base.GradientTransformation:
    """Stop each parameter at zero: `u = -p` where `p + g < 0`, and `u = g` elsewhere.

    Put it last in a chain. A parameter that is negative already goes to zero at least.
    """

    def stopped(g: Array, p: Array) -> Array:
        g, p = at_least_float32(g), at_least_float32(p)
        return array_namespace(g, p).where(p + g < 0, -p, g)

    def update(updates: Tree, params: Tree) -> Tree:
        base.require_params(params, "keep_params_nonnegative")
        return tree.map(stopped, updates, params)

    return base.without_state(update)


@base.recorded
def zero_nans() -> base.GradientTransformation:
    """Replace NaN: `u = 0` where `g` is NaN, and `u = g` elsewhere. Infinities stay."""

    def init(params: Tree) -> ZeroNansState:
        return ZeroNansState(tree.map(lambda p: _has_nan(tree.zeros_like(p)), params))

    def update(
        updates: Tree, state: ZeroNansState, params: Tree = None
    ) -> tuple[Tree, ZeroNansState]:
        xp = array_namespace(updates)
        cleaned = tree.map(lambda g: xp.where(xp.isnan(g), tree.zeros_like(g), g), updates)
        return cleaned, ZeroNansState(tree.map(_has_nan, updates))

    return base.GradientTransformation(init, update)


def _has_nan(x: Array) -> Scalar:
    xp = array_namespace(x)
    return xp.isnan(x) if is_number(x) else xp.any(xp.isnan(x))
