"""The classes `Muon` and `MuonAdamW`."""

from typing import Any

import optree

from optimcore import tree
from optimcore.arrays import validation
from optimcore.arrays.namespace import Array
from optimcore.arrays.wording import brief
from optimcore.optimizers.classes.base import PerParameterOptimizer
from optimcore.optimizers.classes.links import descend
from optimcore.optimizers.keywords import ClassKeywords, Unpack
from optimcore.optimizers.rule import is_real
from optimcore.transforms import base, newton_schulz
from optimcore.transforms.adam import scale_by_adam
from optimcore.transforms.base import GradientTransformation, ScalarOrSchedule
from optimcore.transforms.combining import per_leaf
from optimcore.transforms.complex import on_real_pairs
from optimcore.transforms.masking import MaskOrFn
from optimcore.transforms.matrices import matrix_view
from optimcore.transforms.momentum import TraceState
from optimcore.transforms.muon import MuonDimensionNumbers, scale_by_shape
from optimcore.transforms.newton_schulz import STANDARD_COEFFICIENTS, orthogonalize
from optimcore.transforms.numerics import init_moment, moving_average
from optimcore.transforms.partitioning import partition
from optimcore.tree import Tree

_USUAL_RATE = 0.02
_ROW_PER_OUTPUT = MuonDimensionNumbers(reduction_axis=1, output_axis=0)
_CONSISTENT_RMS = {None: None, "original": None, "match_rms_adamw": 0.2}


def _peak(schedule: base.Schedule) -> float:
    """Return a schedule's largest rate, from a geometric grid of counts refined around the best."""

    def rate(count: int) -> float:
        try:
            return validation.scheduled_rate(schedule, count)  # type: ignore[no-any-return]
        except Exception:  # The run may end before this count; if not, its step raises.
            return 0.0

    counts = sorted({0, *(round(2 ** (power / 4)) for power in range(100))})
    while True:
        best = counts.index(max(counts, key=rate))
        low, high = counts[max(best - 1, 0)], counts[min(best + 1, len(counts) - 1)]
        if high - low <= 2:
            return rate(counts[best])
        counts = sorted({counts[best], high, *range(low, high, max((high - low) // 8, 1))})


class _MatrixOptimizer(PerParameterOptimizer):
    """The rule gets the whole tree, to apply a mask and to name a parameter in an error."""

    state_keys = {"trace": "momentum_buffer", "count": "step", "mu": "exp_avg", "nu": "exp_avg_sq"}

    wrap = staticmethod(base.with_extra_args_support)


class Muon(_MatrixOptimizer):
    """Muon: `p -= lr * (sqrt(max(1, rows / columns)) * orthogonalize(m) + weight_decay * p)`.

    `m = momentum * m + (1 - momentum) * g`, and the iteration is that of `contrib.scale_by_muon`.
    It runs in at least float32, where PyTorch's runs in bfloat16. From Jordan et al., 2024, "Muon:
    an optimizer for hidden layers in neural networks".

    Args:
        params: Matrices with a row for each output, in any form that `Optimizer` takes.
        weight_decay: The share of `p` that a step removes, for each unit of `lr`.
        momentum: The decay of `m`.
        nesterov: Whether to look ahead, to `momentum * m + (1 - momentum) * g`.
        ns_coefficients: The coefficients of the Newton-Schulz iteration, or the name `"standard"`,
            `"dion"` or `"polar_express"`.
        eps: The least norm that `m` is divided by.
        ns_steps: The number of iterations.
        adjust_lr_fn: `"match_rms_adamw"` replaces the root by `0.2 * sqrt(max(rows, columns))`,
            which suits AdamW's rates (Liu et al., 2025). `None` and `"original"` keep it.
    """

    def __init__(
        self,
        params: Any,
        lr: ScalarOrSchedule = 1e-3,
        weight_decay: ScalarOrSchedule = 0.1,
        momentum: ScalarOrSchedule = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] | str = STANDARD_COEFFICIENTS,
        eps: ScalarOrSchedule = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        **options: Unpack[ClassKeywords],
    ) -> None:
        super().__init__(locals())

    @staticmethod
    def rule(
        lr: float,
        weight_decay: float,
        momentum: float,
        nesterov: bool,
        ns_coefficients: tuple[float, float, float] | str,
        eps: float,
        ns_steps: int,
        adjust_lr_fn: str | None,
    ) -> GradientTransformation:
        momentum = validation.non_negative("momentum", momentum)
        eps = validation.non_negative("eps", eps)
        polynomials = newton_schulz.checked_polynomials(
            "ns_coefficients", ns_coefficients, ns_steps
        )
        if adjust_lr_fn not in _CONSISTENT_RMS:
            raise ValueError(
                f"adjust_lr_fn must be one of {list(_CONSISTENT_RMS)}, not {brief(adjust_lr_fn)}"
            )

        def init(params: Tree) -> TraceState:
            for path, param in zip(optree.tree_paths(params), tree.leaves(params), strict=True):
                if len(shape := tuple(param.shape)) != 2:
                    name = ".".join(map(str, path))
                    raise ValueError(
                        f"Muon takes only matrices, and parameter {name!r} has shape {shape}; "
                        "MuonAdamW gives to AdamW whatever its muon_mask leaves out"
                    )
            return TraceState(init_moment(params))

        def direction(x: Array) -> Array:
            view = matrix_view(x.shape, MuonDimensionNumbers())
            return orthogonalize(x, view, polynomials, eps, eps_is_floor=True)

        def update(
            updates: Tree, state: TraceState, params: Tree = None
        ) -> tuple[Tree, TraceState]:
            average = moving_average(state.trace, updates, momentum)
            ahead = moving_average(average, updates, momentum) if nesterov else average
            return tree.map(direction, ahead), TraceState(tree.cast_like(average, state.trace))

        return descend(
            GradientTransformation(init, update),
            scale_by_shape(_ROW_PER_OUTPUT, _CONSISTENT_RMS[adjust_lr_fn]),
            lr=lr,
            weight_decay=weight_decay,
            decoupled=True,
        )


class MuonAdamW(_MatrixOptimizer):
    """`Muon` at `lr` for the chosen matrices, and `AdamW` at `adamw_lr * lr / base_lr` elsewhere.

    So a schedule, or a change of `lr`, scales both rates. The division of labour is that of Jordan
    et al., 2024, "Muon: an optimizer for hidden layers in neural networks", who also leave the
    embeddings and the last layer to AdamW. PyTorch has no such class. The arguments from
    `momentum` to `adjust_lr_fn` are `Muon`'s.

    Args:
        lr: Muon's learning rate: a number or a schedule.
        adamw_lr: AdamW's learning rate while `lr` is `base_lr`.
        muon_mask: Which matrices Muon takes, as for `masked`. By default it takes all whose
            sides are both `min_side` or longer.
        base_lr: By default the `lr` given here, or the peak of that schedule; 0.02 if it is 0.
        min_side: The default of 2 leaves a bias of shape `(n, 1)` or `(1, n)` to AdamW.
        weight_decay: Muon's decay of weights.
        adamw_betas: The decays of AdamW's moments.
        adamw_eps: Added to AdamW's denominator.
        adamw_weight_decay: AdamW's decay of weights.
    """

    def __init__(
        self,
        params: Any,
        lr: ScalarOrSchedule = _USUAL_RATE,
        adamw_lr: ScalarOrSchedule = 3e-4,
        muon_mask: MaskOrFn = None,
        *,
        base_lr: float | None = None,
        min_side: int = 2,
        weight_decay: ScalarOrSchedule = 0.1,
        momentum: ScalarOrSchedule = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] | str = STANDARD_COEFFICIENTS,
        eps: ScalarOrSchedule = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        adamw_betas: tuple[float, float] = (0.9, 0.999),
        adamw_eps: ScalarOrSchedule = 1e-8,
        adamw_weight_decay: ScalarOrSchedule = 1e-2,
        **options: Unpack[ClassKeywords],
    ) -> None:
        if base_lr is None:
            base_lr = _peak(lr) if callable(lr) else lr
            base_lr = base_lr if is_real(base_lr) and base_lr > 0 else _USUAL_RATE
        super().__init__(locals())

    def _rates(self) -> dict[str, float]:
        adamw_lr, base_lr = map(self._by_parameter, ("adamw_lr", "base_lr"))
        return {
            name: rate / base_lr[name] * adamw_lr[name] if "exp_avg" in self.state[name] else rate
            for name, rate in super()._rates().items()
        }

    @staticmethod
    def rule(
        lr: float,
        adamw_lr: float,
        muon_mask: MaskOrFn,
        base_lr: float,
        weight_decay: float,
        momentum: float,
        nesterov: bool,
        ns_coefficients: tuple[float, float, float] | str,
        eps: float,
        ns_steps: int,
        adjust_lr_fn: str | None,
        adamw_betas: tuple[float, float],
        adamw_eps: float,
        adamw_weight_decay: float,
        min_side: int = 0,  # That of a pickle which has none.
    ) -> GradientTransformation:
        for_matrices = Muon.rule(
            lr, weight_decay, momentum, nesterov, ns_coefficients, eps, ns_steps, adjust_lr_fn
        )
        min_side = validation.whole("min_side", min_side)
        b1, b2 = validation.decay_rates("adamw_betas", adamw_betas)
        share = validation.non_negative("lr", lr) / validation.positive("base_lr", base_lr)
        adamw = descend(
            scale_by_adam(b1, b2, validation.non_negative("adamw_eps", adamw_eps)),
            lr=share * validation.non_negative("adamw_lr", adamw_lr),
            weight_decay=validation.non_negative("adamw_weight_decay", adamw_weight_decay),
            decoupled=True,
        )

        def labels(params: Tree) -> Any:
            flags = muon_mask(params) if callable(muon_mask) else muon_mask
            if flags is None:
                flags = tree.map(lambda p: p.ndim == 2 and min(p.shape) >= min_side, params)
            return tree.map(lambda flag: "muon" if flag else "adamw", flags)

        return partition({"muon": for_matrices, "adamw": per_leaf(on_real_pairs(adamw))}, labels)
