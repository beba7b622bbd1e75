"""The class for LAMB."""

from typing import Any, ClassVar

from optimcore.optimizers.classes.base import PerParameterOptimizer
from optimcore.transforms.base import ScalarOrSchedule
from optimcore.transforms.class_rules.lamb import lamb_rule


class LAMB(PerParameterOptimizer):
    """LAMB: `r = a + weight_decay * p`, `p -= lr * r * norm(p) / norm(r)`.

    `a` is Adam's direction, and the norms are those of each parameter. From You et al., 2020,
    "Large batch optimization for deep learning: training BERT in 76 minutes". PyTorch has no such
    class; the numbers are those of `lamb`.

    Args:
        params: The parameters, in any form that `Optimizer` takes.
        lr: The learning rate: a number or a schedule.
        betas: The decays of Adam's moments.
        eps: Added to Adam's denominator.
        weight_decay: The share of `p` in `r`.
        **options: Those of `Optimizer`, such as `clip_norm`.
    """

    _state_keys: ClassVar[dict[str, str]] = {"count": "step", "mu": "exp_avg", "nu": "exp_avg_sq"}

    def __init__(
        self,
        params: Any,
        lr: ScalarOrSchedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0,
        **options: Any,
    ) -> None:
        hyperparams = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, lamb_rule, hyperparams, **options)
