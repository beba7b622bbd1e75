"""Which parameters go without state: those that have never had a gradient, if the rule allows.

The step function sees such a parameter as `None`, like one that has no data yet.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from optimcore.arrays.namespace import Array
from optimcore.optimizers.state.flat import FlatState

if TYPE_CHECKING:
    from optimcore.optimizers.static_args import StaticArgs
    from optimcore.optimizers.step.function import StepFunction

_LEAFWISE = frozenset(
    """adabelief adadelta adafactor adagrad adam adamax adamaxw adamw adan add_decayed_weights
    amsgrad clip clip_by_block_rms identity lamb lion nadam nadamw radam rmsprop scale
    scale_by_adam scale_by_learning_rate scale_by_rms scale_by_schedule scale_by_trust_ratio sgd
    sign_sgd trace yogi""".split()  # noqa: SIM905
)
"""Factories in whose rules no parameter affects another, and shared state only counts steps."""

_SMALL = 2**16
"""State for fewer elements than this saves too little to be worth a trace of its own."""
_MOST_STAGES = 64
"""Unfreezing in more stages than this is not told from gradients that come at random."""


def is_possible(function: "StepFunction", dynamic_args: Sequence[float]) -> bool:
    """Whether leaving out a parameter with no gradient changes nothing for the others."""
    options = function.options
    # A rank's own micro-batches would give state to parameters that other ranks leave out.
    if options.shard or (options.comm is not None and options.update_every > 1):
        return False
    return _is_leafwise_rule(function.static_args, dynamic_args, lambda mask: mask is None)


def ignores_values(static_args: "StaticArgs", dynamic_args: Sequence[float]) -> bool:
    """Whether the rule's first state is known to depend only on the parameters' forms."""
    return static_args.is_our_class or _is_leafwise_rule(
        static_args, dynamic_args, lambda mask: not callable(mask)
    )


def _is_leafwise_rule(
    static_args: "StaticArgs", dynamic_args: Sequence[float], allows: Callable[[Any], bool]
) -> bool:
    """Whether it treats each parameter alone, and has only the masks that `allows` does."""
    rule = static_args.rule
    if rule.is_ready:
        return _is_leafwise(rule.source, allows)
    is_class = rule.state_keys is not None
    home = "optimcore.optimizers.classes." if is_class else "optimcore.transforms."
    if not (static_args.is_ours and _is_in(home, rule.source)):
        return False
    if is_class and not _is_in(home, rule.wrap):
        return False
    # A class has one form for all its groups.
    groups = range(1 if is_class else len(static_args.templates))
    built = (rule.source(**static_args.arguments(group, dynamic_args)) for group in groups)
    return all(_is_leafwise(rule.wrap(tx) if is_class else tx, allows, is_class) for tx in built)


def _is_in(package: str, function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith(package)


def _is_leafwise(
    tx: Any, allows: Callable[[Any], bool], is_class: bool = False, is_first: bool = True
) -> bool:
    recipe: Any = getattr(tx.update, "recipe", None)
    if recipe is None or recipe != getattr(tx.init, "recipe", None):
        return False
    if not _is_in("optimcore.transforms.", recipe.factory):
        return False
    name = getattr(recipe.factory, "__name__", None)
    if name == "chain":
        links = enumerate(recipe.args)
        return all(_is_leafwise(link, allows, is_first=is_first and i == 0) for i, link in links)
    if name == "per_leaf":  # Noise depends on a leaf's position, and no class draws any.
        return is_class
    if name == "clip_by_global_norm":  # Only at the start is a missing gradient sure to add 0.
        return is_first
    if name not in _LEAFWISE:
        return False
    given = inspect.signature(recipe.factory).bind(*recipe.args, **recipe.kwargs).arguments
    return all(allows(value) for key, value in given.items() if "mask" in key)


def after(state: FlatState, gradients: list[Array]) -> frozenset[int]:
    """Return the parameters that stay frozen, given a step's gradients.

    Each new set costs a trace. So unless this looks like a stage of gradual unfreezing, in which
    a good part of the model joins all that was trained, the small parameters get their state too.
    """
    given = {position for position, gradient in enumerate(gradients) if gradient is not None}
    if not (arrivals := given & state.frozen):
        return state.frozen
    trained = {position for position, spec in enumerate(state.trained_specs) if spec}
    rest = state.frozen - arrivals
    if not trained or (trained <= given and len(arrivals) * _MOST_STAGES >= len(gradients)):
        return rest
    return frozenset(i for i in rest if (x := state.specs[i]) and math.prod(x.shape) >= _SMALL)
