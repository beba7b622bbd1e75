"""The classes for steps along signs."""

from typing import Any

from optimcore.arrays import validation
from optimcore.optimizers.classes.base import PerParameterOptimizer
from optimcore.optimizers.classes.links import orient, pair
from optimcore.optimizers.keywords import ClassKeywords, Unpack
from optimcore.transforms import rprop
from optimcore.transforms.base import GradientTransformation, ScalarOrSchedule
from optimcore.transforms.combining import chain
from optimcore.transforms.lion import lion
from optimcore.transforms.rprop import growing_factor, scale_by_rprop, step_size_limits
from optimcore.transforms.scaling import scale


class Rprop(PerParameterOptimizer):
    """Resilient backpropagation: `p -= size * sign(g)`, for full batches.

    An element's `size` grows while its gradient keeps its sign. When the sign changes, it shrinks
    and the element rests for a step. From Riedmiller and Braun, 1993, "A direct adaptive method for
    faster backpropagation learning: the RPROP algorithm".

    Args:
        lr: The first `size`. It is read once, at a parameter's first gradient, so a schedule or
            a later change is refused.
        etas: The factors by which `size` shrinks and grows.
        step_sizes: The smallest and the largest `size`.
    """

    state_keys = {"count": "step", "step_sizes": "step_size", "prev_updates": "prev"}
    _seeds = ("lr",)

    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        maximize: bool = False,
        **options: Unpack[ClassKeywords],
    ) -> None:
        super().__init__(locals())

    @staticmethod
    def rule(
        lr: float, etas: tuple[float, float], step_sizes: tuple[float, float], maximize: bool
    ) -> GradientTransformation:
        eta_minus, eta_plus = pair("etas", etas)
        steps = scale_by_rprop(
            validation.non_negative("lr", lr),
            rprop.shrinking_factor("etas[0]", eta_minus),
            growing_factor("etas[1]", eta_plus),
            *step_size_limits(("step_sizes[0]", "step_sizes[1]"), *pair("step_sizes", step_sizes)),
            variant="pytorch",
        )
        return chain(orient(maximize), steps, scale(-1.0))


class Lion(PerParameterOptimizer):
    """Lion: `p -= lr * sign(b1 * m + (1 - b1) * g)`, then `m = b2 * m + (1 - b2) * g`.

    From Chen et al., 2023, "Symbolic discovery of optimization algorithms". PyTorch has no such
    class; the numbers are those of `lion`.

    Args:
        lr: A number or a schedule; usually a third to a tenth of Adam's.
        betas: `b1` and `b2`.
        weight_decay: The share of `p` that a step removes, for each unit of `lr`.
    """

    state_keys = {"count": "step", "mu": "exp_avg"}

    def __init__(
        self,
        params: Any,
        lr: ScalarOrSchedule = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: ScalarOrSchedule = 0,
        **options: Unpack[ClassKeywords],
    ) -> None:
        super().__init__(locals())

    @staticmethod
    def rule(lr: float, betas: tuple[float, float], weight_decay: float) -> GradientTransformation:
        b1, b2 = validation.decay_rates("betas", betas, each=True)
        return lion(validation.non_negative("lr", lr, each=True), b1, b2, weight_decay=weight_decay)
