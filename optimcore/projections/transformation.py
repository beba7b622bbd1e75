"""A rule whose steps end in a set."""

from collections.abc import Callable
from typing import Any

import numpy as np

from optimcore import tree
from optimcore.arrays import namespace, pytrees
from optimcore.arrays.context import setting
from optimcore.arrays.control import select
from optimcore.arrays.namespace import Array, array_namespace, dtype_name, is_number
from optimcore.projections.checks import require_alike
from optimcore.transforms import base, missing
from optimcore.transforms.base import GradientTransformation, GradientTransformationExtraArgs
from optimcore.transforms.combining import wrapped
from optimcore.transforms.recipes import recorded
from optimcore.tree import Tree, groups
from optimcore.tree.averages import as_float
from optimcore.tree.norms import in_pairs


@recorded
def projected(
    tx: GradientTransformation, projection: Callable[[Tree], Tree]
) -> GradientTransformationExtraArgs:
    """Keep the parameters in a set: `u = projection(p + u) - p`, where `u` is the update of `tx`.

    Parameters that start in a box stay in it exactly, whatever `p + u` rounds to. Nothing may
    change the updates afterwards, so wrap the whole rule. The state is that of `tx`.
    In `Optimizer`, a step raises if a projection of the whole tree would have to move a parameter
    that has no gradient.

    Args:
        tx: The rule, which must have no line search. It is given any extra keywords.
        projection: A function from a tree like the parameters to a point of the set, such as
            `lambda p: projection_box(p, -1, 1)`. It gets 16-bit parameters as float32.
    """
    tx = wrapped("tx", tx)
    if not callable(projection):
        raise TypeError(
            "projection must be a function of the parameters, such as "
            f"lambda p: projection_box(p, -1, 1), not {type(projection).__name__}"
        )

    def init(params: Tree) -> Any:
        state = tx.init(params)
        if any(map(_evaluates_loss, pytrees.leaves(state, _evaluates_loss))):
            raise ValueError(
                "projected cannot wrap a rule that evaluates the loss, such as a line search: it "
                "would try points outside the set, and stall above the minimum. Project a rule "
                "such as sgd or adam; optimize free parameters that the loss maps into the set; "
                "or, for a box, use the L-BFGS-B of oc.minimize(..., bounds=...)"
            )
        return state

    def update(
        updates: Tree, state: Any, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, Any]:
        base.require_params(params, "projected")
        updates, state = tx.update(updates, state, params, **extra_args)
        given, params = params, tree.map(as_float, params)
        updates = tree.map(_in_dtype_of, params, updates)
        if gaps := missing.gaps():
            present = tree.map(gaps.of, given)
            updates = tree.map(
                lambda flag, u: select(flag, u, tree.zeros_like(u)), present, updates
            )
        with np.errstate(over="ignore"):  # A box takes an infinity back.
            free = base.apply_updates(params, updates)
        reduced: list[Tree] = []
        with setting(groups.reductions_seen, reduced if gaps else None):
            targets = projection(free)
        require_alike("the result of projection", targets, "the parameters", params)
        targets = tree.cast_like(targets, params)
        if gaps and reduced:
            gaps.refuse_lazy(given, "projects all rows together")
        if any(not namespace.is_array(each) for each in reduced):
            _require_still(present, free, targets)
        with np.errstate(over="ignore", invalid="ignore"):
            return tree.map(_update_towards, params, updates, free, targets), state

    return GradientTransformationExtraArgs(init, update)


def _evaluates_loss(state: Any) -> bool:
    return bool(getattr(type(state), "evaluates_loss", False))


def _require_still(present: Tree, free: Tree, targets: Tree) -> None:
    """Refuse a projection that needs to move a parameter whose update will be discarded."""
    xp = array_namespace(free)
    flags = tree.map(lambda flag, x, y: xp.logical_or(flag, xp.all(x == y)), present, free, targets)
    if not in_pairs(xp.logical_and, tree.leaves(flags), True):
        raise ValueError(
            "the projection spans several parameters, and would move one that has no gradient; "
            "nothing was changed. Give it zeros to let it move, or leave it out of the projection."
        )


def _in_dtype_of(param: Array, update: Array) -> Array:
    return tree.zeros_like(param) if update is None else tree.cast_like(update, param)


def _update_towards(param: Array, update: Array, free: Array, target: Array) -> Array:
    """Return an update that takes `param` to `target`, or else rounds away from `free`.

    `free` is where `update` leads. Where the projection moved it, it lies beyond the wall that
    `target` is on, so the other side of `target` is the inside.
    """
    xp = array_namespace(param, target)
    step = target - param
    if not namespace.is_complex(param):
        limits = np.finfo("float64" if is_number(param) else dtype_name(param.dtype))
        half_eps, largest = float(limits.eps) / 2, float(limits.max)
        step = xp.minimum(xp.maximum(step, -largest), largest)
        landed = param + step
        too_high, too_low = (free > target) & (landed > target), (free < target) & (landed < target)
        # The exact difference lies between `step` and the next float inwards, so that one is
        # enough. These are its two neighbours; kernels have no `nextafter`.
        shorter = step * (1 - half_eps)
        longer = step + step * (half_eps * (1 + 2 * half_eps))
        inwards = xp.where(too_high, xp.minimum(shorter, longer), xp.maximum(shorter, longer))
        step = xp.where(too_high | too_low, inwards, step)
    return xp.where(free == target, update, step)
