"""The class for SOAP."""

from typing import Any

from optimcore.arrays import validation
from optimcore.optimizers.classes.base import PerParameterOptimizer
from optimcore.optimizers.classes.links import orient
from optimcore.optimizers.keywords import ClassKeywords, Unpack
from optimcore.transforms.base import GradientTransformation, ScalarOrSchedule
from optimcore.transforms.combining import chain, per_leaf
from optimcore.transforms.soap import soap


class SOAP(PerParameterOptimizer):
    """AdamW in the eigenbases of Shampoo's factors, for a whole model of real parameters.

    ```
    p = (p - lr * scale_by_soap(g)) * (1 - lr * weight_decay)
    ```

    Each axis of an array with two or more is rotated, and vectors and scalars get AdamW. A
    parameter's first step only finds its bases, and does not move it. From Vyas et al., 2024,
    "SOAP: improving and stabilizing Shampoo using Adam". PyTorch has no such class.

    Args:
        betas: The decays of Adam's moments.
        shampoo_beta: The decay of the factors. `None`, or the authors' -1, means `betas[1]`.
        eps: Added to the denominator, before its bias is corrected.
        weight_decay: The share of `p` that a step removes, for each unit of `lr`.
        precondition_frequency: The number of steps from one refresh of the bases to the next.
        max_precond_dim: A longer axis is not rotated. One of length `n` keeps `2 * n**2` numbers.
    """

    state_keys = {"count": "step", "mu": "exp_avg", "nu": "exp_avg_sq"}

    def __init__(
        self,
        params: Any,
        lr: ScalarOrSchedule = 3e-3,
        betas: tuple[float, float] = (0.95, 0.95),
        shampoo_beta: float | None = None,
        eps: ScalarOrSchedule = 1e-8,
        weight_decay: ScalarOrSchedule = 0.01,
        precondition_frequency: int = 10,
        max_precond_dim: int = 10000,
        *,
        maximize: bool = False,
        **options: Unpack[ClassKeywords],
    ) -> None:
        if isinstance(shampoo_beta, int | float) and shampoo_beta == -1:
            shampoo_beta = None
        super().__init__(locals())

    @staticmethod
    def wrap(tx: GradientTransformation) -> GradientTransformation:
        return per_leaf(tx)

    @staticmethod
    def rule(
        lr: float,
        betas: tuple[float, float],
        shampoo_beta: float | None,
        eps: float,
        weight_decay: float,
        precondition_frequency: int,
        max_precond_dim: int,
        maximize: bool,
    ) -> GradientTransformation:
        b1, b2 = validation.decay_rates("betas", betas)
        lr = validation.non_negative("lr", lr, each=True)
        settings = shampoo_beta, eps, weight_decay, precondition_frequency, max_precond_dim
        return chain(orient(maximize), soap(lr, b1, b2, *settings))
