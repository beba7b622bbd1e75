"""The class for Adan."""

from typing import Any, ClassVar

from optimcore.optimizers.classes.base import PerParameterOptimizer
from optimcore.transforms.base import ScalarOrSchedule
from optimcore.transforms.class_rules.adan import adan_rule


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
        params: The parameters, in any form that `Optimizer` takes.
        lr: The learning rate: a number or a schedule.
        betas: The decays of the three averages.
        eps: Added to the denominator.
        weight_decay: How strongly `p` shrinks, for each unit of `lr`.
        no_prox: Whether to decay as `AdamW` does: `p = p * (1 - lr * weight_decay) - lr * u`.
        **options: Those of `Optimizer`, such as `clip_norm`.
    """

    _state_keys: ClassVar[dict[str, str]] = {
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
        eps: float = 1e-8,
        weight_decay: float = 0,
        no_prox: bool = False,
        **options: Any,
    ) -> None:
        hyperparams = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "no_prox": no_prox,
        }
        super().__init__(params, adan_rule, hyperparams, **options)
