"""The class for Adan."""

from typing import Any

from optimcore.arrays import validation
from optimcore.optimizers.classes.base import PerParameterOptimizer
from optimcore.optimizers.classes.links import descend
from optimcore.optimizers.keywords import ClassKeywords, Unpack
from optimcore.transforms.adan import scale_by_adan
from optimcore.transforms.base import GradientTransformation, ScalarOrSchedule


class Adan(PerParameterOptimizer):
    """Adaptive Nesterov momentum.

    ```
    u = (m_hat + b2 * v_hat) / (sqrt(n_hat) + eps)
    p = (p - lr * u) / (1 + lr * weight_decay)
    ```

    With `d` the change in `g`, the corrected moving averages `m_hat`, `v_hat` and `n_hat` are of
    `g`, `d` and `(g + b2 * d)**2`. The function `adan` weights by `1 - b2` instead, as optax does.
    From Xie et al., 2022, "Adan: adaptive Nesterov momentum algorithm for faster optimizing deep
    models". PyTorch has no such class.

    Args:
        betas: The decays of the three averages.
        eps: Added to the denominator.
        weight_decay: How strongly `p` shrinks, for each unit of `lr`.
        no_prox: Whether to decay as `AdamW` does: `p = p * (1 - lr * weight_decay) - lr * u`.
    """

    state_keys = {
        "t": "step",
        "m": "exp_avg",
        "v": "exp_avg_diff",
        "n": "exp_avg_sq",
        "g": "prev_grad",
    }

    def __init__(
        self,
        params: Any,
        lr: ScalarOrSchedule = 1e-3,
        betas: tuple[float, float, float] = (0.98, 0.92, 0.99),
        eps: ScalarOrSchedule = 1e-8,
        weight_decay: ScalarOrSchedule = 0,
        no_prox: bool = False,
        **options: Unpack[ClassKeywords],
    ) -> None:
        super().__init__(locals())

    @staticmethod
    def rule(
        lr: float, betas: tuple[float, float, float], eps: float, weight_decay: float, no_prox: bool
    ) -> GradientTransformation:
        b1, b2, b3 = validation.decay_rates("betas", betas, 3, each=True)
        lr = validation.non_negative("lr", lr, each=True)
        weight_decay = validation.non_negative("weight_decay", weight_decay, each=True)
        # (p - lr * u) / (1 + lr * weight_decay) is a step with decoupled decay, at a lower rate.
        rate = lr if no_prox else lr / (1 + lr * weight_decay)
        direction = scale_by_adan(b1, b2, b3, eps, change_weight=b2)
        return descend(direction, lr=rate, weight_decay=weight_decay, decoupled=True)
