"""Cautious updates: moving only where a rule and the latest gradient agree."""

import inspect
import math
from typing import Any

from optimcore import tree
from optimcore.arrays import validation
from optimcore.arrays.namespace import Array, array_namespace, at_least_float32
from optimcore.transforms import base, combining, recipes
from optimcore.transforms.complex import require_real
from optimcore.tree import Tree
from optimcore.tree.core import map_present

_LEAST_SHARE = 1e-3

_DIRECTIONS = frozenset(
    """add_decayed_weights clip clip_by_block_rms clip_by_global_norm ema identity scale_by_adam
    scale_by_adamax scale_by_amsgrad scale_by_belief scale_by_lion scale_by_radam scale_by_rms
    scale_by_trust_ratio scale_by_yogi trace""".split()  # noqa: SIM905
)
"""Factories whose updates point along the gradient, whatever their arguments."""


@base.recorded
def cautious(
    inner: base.GradientTransformation, *, negated: bool | None = None
) -> base.GradientTransformationExtraArgs:
    """Keep the elements of an update that go downhill on the latest gradient, and rescale them.

    ```
    u = inner(g)
    keep = u * g < 0 if negated else u * g > 0
    u = u * keep / max(mean(keep), 1e-3)
    ```

    The mean is over each array. `cautious(adamw(0.1))` masks the weight decay with the rest. To
    decay every element, as pytorch-optimizer does, wrap only the direction:
    `chain(cautious(scale_by_adam()), add_decayed_weights(0.01), scale_by_learning_rate(0.1))`.

    From Liang et al., 2024, "Cautious optimizers: improving training with one line of code".

    Args:
        inner: A whole rule or a direction, for real parameters.
        negated: True if the updates of `inner` are added to the parameters, as those of `adam`
            are. False if they point along the gradient, as those of `scale_by_adam` do. It may be
            left out for our whole rules, the common directions, and chains of them; for any other
            rule that is an error.
    """
    checked = combining.wrapped("inner", inner)
    if negated is None:
        if not (sign := _sign(inner)):
            raise TypeError(
                "cautious cannot tell which way this rule's updates point; pass negated=True if "
                "they are added to the parameters, as adam's are, or negated=False if they point "
                "along the gradient, as scale_by_adam's do"
            )
        negated = sign < 0
    negated = validation.flag("negated", negated)

    def masked(u: Array, g: Array) -> Array:
        xp, u = array_namespace(u, g), at_least_float32(u)
        # The product of two small numbers could underflow to 0.
        agreement = u * xp.sign(at_least_float32(g))
        keep = xp.where(agreement < 0 if negated else agreement > 0, xp.ones_like(u), 0.0)
        share = xp.sum(keep) / max(tree.size(u), 1)
        return u * keep / xp.maximum(share, _LEAST_SHARE)

    def init(params: Tree) -> Any:
        require_real(params, "cautious")
        return checked.init(params)

    def update(
        updates: Tree, state: Any, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, Any]:
        proposed, state = checked.update(updates, state, params, **extra_args)
        return map_present(masked, proposed, updates), state

    return base.GradientTransformationExtraArgs(init, update)


def _sign(tx: Any) -> int:
    """Return 1 if a rule's updates point along the gradient, -1 if against it, and 0 if unknown."""
    recipe = recipes.call_that_built(tx)
    if recipe is None or not inspect.isfunction(factory := recipe.factory):
        return 0
    if (name := factory.__name__) == "chain":
        return math.prod(map(_sign, recipe.args))
    call = inspect.signature(factory).bind(*recipe.args, **recipe.kwargs)
    call.apply_defaults()
    has_rate = call.arguments.get("learning_rate") is not None
    if name == "scale_by_learning_rate":
        return -1 if has_rate and call.arguments["flip_sign"] else 1
    if name in _DIRECTIONS:
        return 1
    return -1 if has_rate and not name.startswith("scale_by_") else 0
