"""The rules of the classes `Muon` and `MuonAdamW`. Each sees the whole tree of parameters."""

from typing import Any

import optree

from optimcore import tree
from optimcore.arrays import validation
from optimcore.arrays.namespace import Array
from optimcore.transforms.adam import scale_by_adam
from optimcore.transforms.base import GradientTransformation
from optimcore.transforms.class_rules.shared import descend
from optimcore.transforms.combining import per_leaf
from optimcore.transforms.complex import on_real_pairs
from optimcore.transforms.masking import MaskOrFn
from optimcore.transforms.matrices import matrix_view
from optimcore.transforms.momentum import TraceState
from optimcore.transforms.muon import MuonDimensionNumbers, scale_by_shape
from optimcore.transforms.newton_schulz import checked_polynomials, is_table, orthogonalize
from optimcore.transforms.numerics import init_moment, moving_average
from optimcore.transforms.partitioning import partition
from optimcore.tree import Tree

_ROW_PER_OUTPUT = MuonDimensionNumbers(reduction_axis=1, output_axis=0)
_CONSISTENT_RMS = {None: None, "original": None, "match_rms_adamw": 0.2}


def muon_rule(
    lr: float,
    weight_decay: float,
    momentum: float,
    nesterov: bool,
    ns_coefficients: tuple[float, float, float],
    eps: float,
    ns_steps: int,
    adjust_lr_fn: str | None,
) -> GradientTransformation:
    """The rule of `Muon`."""
    momentum = validation.non_negative("momentum", momentum)
    eps = validation.non_negative("eps", eps)
    rows = checked_polynomials("ns_coefficients", ns_coefficients, ns_steps)
    polynomials = rows if is_table(ns_coefficients) else rows * int(ns_steps)
    if adjust_lr_fn not in _CONSISTENT_RMS:
        raise ValueError(
            f"adjust_lr_fn must be one of {list(_CONSISTENT_RMS)}, not {adjust_lr_fn!r}"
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

    def update(updates: Tree, state: TraceState, params: Tree = None) -> tuple[Tree, TraceState]:
        average = moving_average(state.trace, updates, momentum)
        ahead = moving_average(average, updates, momentum) if nesterov else average
        return tree.map(direction, ahead), TraceState(tree.cast_like(average, state.trace))

    return descend(
        GradientTransformation(init, update),
        scale_by_shape(_ROW_PER_OUTPUT, _CONSISTENT_RMS[adjust_lr_fn]),
        lr=lr,
        weight_decay=weight_decay,
        maximize=False,
        decoupled=True,
    )


def muon_adamw_rule(
    lr: float,
    adamw_lr: float,
    muon_mask: MaskOrFn,
    base_lr: float,
    weight_decay: float,
    momentum: float,
    nesterov: bool,
    ns_coefficients: tuple[float, float, float],
    eps: float,
    ns_steps: int,
    adjust_lr_fn: str | None,
    adamw_betas: tuple[float, float],
    adamw_eps: float,
    adamw_weight_decay: float,
) -> GradientTransformation:
    """The rule of `MuonAdamW`."""
    for_matrices = muon_rule(
        lr, weight_decay, momentum, nesterov, ns_coefficients, eps, ns_steps, adjust_lr_fn
    )
    b1, b2 = validation.decay_rates("adamw_betas", adamw_betas)
    share = validation.non_negative("lr", lr) / validation.positive("base_lr", base_lr)
    adamw = descend(
        scale_by_adam(b1, b2, validation.non_negative("adamw_eps", adamw_eps)),
        lr=share * validation.non_negative("adamw_lr", adamw_lr),
        weight_decay=validation.non_negative("adamw_weight_decay", adamw_weight_decay),
        maximize=False,
        decoupled=True,
    )

    def labels(params: Tree) -> Any:
        flags = muon_mask(params) if callable(muon_mask) else muon_mask
        if flags is None:
            flags = tree.map(lambda param: param.ndim == 2, params)
        return tree.map(lambda flag: "muon" if flag else "adamw", flags)

    return partition({"muon": for_matrices, "adamw": per_leaf(on_real_pairs(adamw))}, labels)
