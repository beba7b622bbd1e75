"""The class for LAMB."""

from typing import Any

from optimcore.arrays import validation
from optimcore.optimizers.classes.base import PerParameterOptimizer
from optimcore.optimizers.keywords import ClassKeywords, Unpack
from optimcore.transforms.base import GradientTransformation, ScalarOrSchedule
from optimcore.transforms.trust_ratio import lamb


class LAMB(PerParameterOptimizer):
    """LAMB: `r = a + weight_decay * p`, `p -= lr * r * norm(p) / norm(r)`.

    `a` is Adam's direction, and the norms are those of each parameter. From You et al., 2020,
    "Large batch optimization for deep learning: training BERT in 76 minutes". PyTorch has no such
    class; the numbers are those of `lamb`.

    Args:
        betas: The decays of Adam's moments.
        eps: Added to Adam's denominator.
        weight_decay: The share of `p` in `r`.
    """

    state_keys = {"count": "step", "mu": "exp_avg", "nu": "exp_avg_sq"}

    def __init__(
        self,
        params: Any,
        lr: ScalarOrSchedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: ScalarOrSchedule = 1e-6,
        weight_decay: ScalarOrSchedule = 0,
        **options: Unpack[ClassKeywords],
    ) -> None:
        super().__init__(locals())

    @staticmethod
    def rule(
        lr: float, betas: tuple[float, float], eps: float, weight_decay: float
    ) -> GradientTransformation:
        b1, b2 = validation.decay_rates("betas", betas, each=True)
        return lamb(
            validation.non_negative("lr", lr, each=True), b1, b2, eps, weight_decay=weight_decay
        )
