"""The classes for Adam, with coupled and with decoupled weight decay, and for sparse gradients."""

from typing import Any

from optimcore.arrays import validation
from optimcore.optimizers.classes.base import PerParameterOptimizer
from optimcore.optimizers.classes.links import descend
from optimcore.optimizers.keywords import ClassKeywords, Unpack
from optimcore.transforms.adam import ScaleByAdamState, scale_by_adam
from optimcore.transforms.amsgrad import scale_by_amsgrad
from optimcore.transforms.base import GradientTransformation, ScalarOrSchedule
from optimcore.tree import Tree


class Adam(PerParameterOptimizer):
    """Adam: `p -= lr * m / (1 - b1**t) / (sqrt(v / (1 - b2**t)) + eps)`.

    `m` and `v` are moving averages of `g` and `g**2`. From Kingma and Ba, 2015, "Adam: a method for
    stochastic optimization".

    Args:
        betas: The decays of `m` and `v`.
        eps: Added to the denominator.
        weight_decay: The share of `p` that is added to `g`.
        amsgrad: Whether to use the largest `v` so far (Reddi et al., 2018).
        decoupled_weight_decay: Whether to decay as `AdamW` does, rather than through `g`.
        cautious_weight_decay: Whether to decay only where `(p >= 0) == (m >= 0)`, with the updated
            first moment `m` (Chen et al., 2025). It needs `decoupled_weight_decay`.
    """

    state_keys = {"count": "step", "mu": "exp_avg", "nu": "exp_avg_sq", "nu_max": "max_exp_avg_sq"}

    def __init__(
        self,
        params: Any,
        lr: ScalarOrSchedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: ScalarOrSchedule = 1e-8,
        weight_decay: ScalarOrSchedule = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        cautious_weight_decay: bool = False,
        **options: Unpack[ClassKeywords],
    ) -> None:
        super().__init__(locals())

    @staticmethod
    def rule(
        lr: float,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
        amsgrad: bool,
        maximize: bool,
        decoupled_weight_decay: bool,
        cautious_weight_decay: bool,
    ) -> GradientTransformation:
        b1, b2 = validation.decay_rates("betas", betas, each=True)
        if cautious_weight_decay and not decoupled_weight_decay:
            raise ValueError(
                "cautious_weight_decay=True needs decoupled_weight_decay=True, or the class AdamW"
            )
        return descend(
            scale_by_amsgrad(b1, b2, eps, correct_after_max=True)
            if amsgrad
            else scale_by_adam(b1, b2, eps),
            lr=lr,
            weight_decay=weight_decay,
            maximize=maximize,
            decoupled=decoupled_weight_decay,
            cautious=cautious_weight_decay,
        )


class AdamW(Adam):
    """Adam's step, and beside it `p -= lr * weight_decay * p`.

    From Loshchilov and Hutter, 2019, "Decoupled weight decay regularization". The arguments are
    `Adam`'s, but `weight_decay` is the share of `p` that a step removes, for each unit of `lr`.
    """

    def __init__(
        self,
        params: Any,
        lr: ScalarOrSchedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: ScalarOrSchedule = 1e-8,
        weight_decay: ScalarOrSchedule = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        cautious_weight_decay: bool = False,
        **options: Unpack[ClassKeywords],
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            decoupled_weight_decay=True,
            cautious_weight_decay=cautious_weight_decay,
            **options,
        )


class SparseAdam(PerParameterOptimizer):
    """Lazy Adam: `p -= lr * sqrt(1 - b2**t) / (1 - b1**t) * m / (sqrt(v) + eps)`.

    Rows that a sparse gradient does not list stay as they are, and so do their `m` and `v`; `t`
    counts the steps of the whole parameter. A dense gradient lists every row. The option `lazy`
    is always true. `Adam(lazy=True)` differs only in adding `eps` after the correction of `v`.

    Args:
        betas: The decays of `m` and `v`.
        eps: Added to the denominator.
    """

    state_keys = {"count": "step", "mu": "exp_avg", "nu": "exp_avg_sq"}
    _is_lazy = True

    def __init__(
        self,
        params: Any,
        lr: ScalarOrSchedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: ScalarOrSchedule = 1e-8,
        maximize: bool = False,
        **options: Unpack[ClassKeywords],
    ) -> None:
        super().__init__(locals())

    @staticmethod
    def rule(
        lr: float, betas: tuple[float, float], eps: float, maximize: bool
    ) -> GradientTransformation:
        b1, b2 = validation.decay_rates("betas", betas)
        init = scale_by_adam(b1, b2, eps).init

        def update(grads: Tree, state: ScaleByAdamState, params: Tree = None) -> tuple[Tree, Tree]:
            corrected_eps = eps / (1 - b2 ** (state.count + 1)) ** 0.5
            return scale_by_adam(b1, b2, corrected_eps).update(grads, state)

        direction = GradientTransformation(init, update)
        return descend(direction, lr=lr, weight_decay=0, maximize=maximize)
