"""The classes `Muon` and `MuonAdamW`."""

from typing import Any, ClassVar

from optimcore.optimizers.classes.base import PerParameterOptimizer
from optimcore.optimizers.rule import Rule, is_real
from optimcore.transforms.base import ScalarOrSchedule
from optimcore.transforms.class_rules.muon import muon_adamw_rule, muon_rule
from optimcore.transforms.masking import MaskOrFn
from optimcore.transforms.newton_schulz import STANDARD_COEFFICIENTS

_USUAL_RATE = 0.02


class _MatrixOptimizer(PerParameterOptimizer):
    """Its rule takes the whole tree, to choose among the parameters and to name a misfit."""

    _state_keys: ClassVar[dict[str, str]] = {
        "trace": "momentum_buffer",
        "count": "step",
        "mu": "exp_avg",
        "nu": "exp_avg_sq",
    }

    def _describe(self, rule: Any) -> Rule:
        return Rule(rule, super()._describe(rule).name, state_keys=self._state_keys)


class Muon(_MatrixOptimizer):
    """Muon: `p -= lr * (sqrt(max(1, rows / columns)) * orthogonalize(m) + weight_decay * p)`.

    `m = momentum * m + (1 - momentum) * g`, and the iteration is that of `contrib.scale_by_muon`.
    It runs in at least float32, where PyTorch's runs in bfloat16. From Jordan et al., 2024, "Muon:
    an optimizer for hidden layers in neural networks".

    Args:
        params: Matrices with a row for each output, in any form that `Optimizer` takes.
        lr: The learning rate: a number or a schedule.
        weight_decay: The share of `p` that a step removes, for each unit of `lr`.
        momentum: The decay of `m`.
        nesterov: Whether to look ahead, to `momentum * m + (1 - momentum) * g`.
        ns_coefficients: The coefficients of the Newton-Schulz iteration.
        eps: The least norm that `m` is divided by.
        ns_steps: The number of iterations.
        adjust_lr_fn: `"match_rms_adamw"` replaces the root by `0.2 * sqrt(max(rows, columns))`,
            which suits AdamW's rates (Liu et al., 2025). `None` and `"original"` keep it.
        **options: Those of `Optimizer`, such as `clip_norm`.
    """

    def __init__(
        self,
        params: Any,
        lr: ScalarOrSchedule = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = STANDARD_COEFFICIENTS,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        **options: Any,
    ) -> None:
        hyperparams = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
        }
        super().__init__(params, muon_rule, hyperparams, **options)


class MuonAdamW(_MatrixOptimizer):
    """`Muon` at `lr` for the chosen matrices, and `AdamW` at `adamw_lr * lr / base_lr` elsewhere.

    So a schedule, or a change of `lr`, scales both rates. The division of labour is that of Jordan
    et al., 2024, "Muon: an optimizer for hidden layers in neural networks", who also leave the
    embeddings and the last layer to AdamW. PyTorch has no such class.

    Args:
        params: The parameters, in any form that `Optimizer` takes.
        lr: Muon's learning rate: a number or a schedule.
        adamw_lr: AdamW's learning rate while `lr` is `base_lr`.
        muon_mask: Which matrices Muon takes, as for `masked`. By default it takes all.
        base_lr: By default the `lr` given here, or 0.02 if that is 0 or a schedule. With a
            schedule, give its peak.
        weight_decay: Muon's decay of weights.
        momentum: As for `Muon`.
        nesterov: As for `Muon`.
        ns_coefficients: As for `Muon`.
        eps: As for `Muon`.
        ns_steps: As for `Muon`.
        adjust_lr_fn: As for `Muon`.
        adamw_betas: The decays of AdamW's moments.
        adamw_eps: Added to AdamW's denominator.
        adamw_weight_decay: AdamW's decay of weights.
        **options: Those of `Optimizer`, such as `clip_norm`.
    """

    def __init__(
        self,
        params: Any,
        lr: ScalarOrSchedule = _USUAL_RATE,
        adamw_lr: float = 3e-4,
        muon_mask: MaskOrFn = None,
        *,
        base_lr: float | None = None,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = STANDARD_COEFFICIENTS,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        adamw_betas: tuple[float, float] = (0.9, 0.999),
        adamw_eps: float = 1e-8,
        adamw_weight_decay: float = 1e-2,
        **options: Any,
    ) -> None:
        if base_lr is None:
            base_lr = lr if not callable(lr) and is_real(lr) and lr > 0 else _USUAL_RATE
        hyperparams = {
            "lr": lr,
            "adamw_lr": adamw_lr,
            "muon_mask": muon_mask,
            "base_lr": base_lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "adamw_betas": adamw_betas,
            "adamw_eps": adamw_eps,
            "adamw_weight_decay": adamw_weight_decay,
        }
        super().__init__(params, muon_adamw_rule, hyperparams, **options)
