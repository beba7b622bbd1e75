"""Gradient optimizers for plain arrays: written once, run as fused kernels.

Classes have PyTorch's names and numbers, and lower-case functions have optax's.
"""

import pkgutil
from typing import Any

from optimcore import schedules, transforms, tree, tree_utils
from optimcore.arrays.control import call, cond
from optimcore.arrays.namespace import array_namespace
from optimcore.arrays.threads import get_num_threads, set_num_threads
from optimcore.checkpoint import load, save
from optimcore.optimizers.classes import (
    ASGD,
    LAMB,
    LBFGS,
    SGD,
    Adadelta,
    Adafactor,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    Adan,
    Lion,
    Momentum,
    Muon,
    MuonAdamW,
    NAdam,
    RAdam,
    RMSprop,
    Rprop,
)
from optimcore.optimizers.optimizer import Optimizer
from optimcore.params.frameworks import register_parameter_type
from optimcore.params.gradient_clipping import clip_grad_norm_, clip_grad_value_
from optimcore.params.param import Param
from optimcore.schedules import (
    compose_schedules,
    constant_schedule,
    cosine_decay_schedule,
    cosine_onecycle_schedule,
    exponential_decay,
    join_schedules,
    linear_onecycle_schedule,
    linear_schedule,
    noam_schedule,
    piecewise_constant_schedule,
    piecewise_interpolate_schedule,
    polynomial_schedule,
    sgdr_schedule,
    warmup_constant_schedule,
    warmup_cosine_decay_schedule,
    warmup_exponential_decay_schedule,
)
from optimcore.transforms.accumulation import (
    ApplyEvery,
    MultiSteps,
    MultiStepsState,
    ShouldSkipUpdateFunction,
    apply_every,
    skip_large_updates,
    skip_not_finite,
)
from optimcore.transforms.adabelief import ScaleByBeliefState, adabelief, scale_by_belief
from optimcore.transforms.adadelta import ScaleByAdaDeltaState, adadelta, scale_by_adadelta
from optimcore.transforms.adafactor import FactoredState, adafactor, scale_by_factored_rms
from optimcore.transforms.adagrad import ScaleByRssState, adagrad, scale_by_rss
from optimcore.transforms.adam import ScaleByAdamState, adam, adamw, scale_by_adam
from optimcore.transforms.adamax import adamax, adamaxw, scale_by_adamax
from optimcore.transforms.adan import ScaleByAdanState, adan, scale_by_adan
from optimcore.transforms.amsgrad import ScaleByAmsgradState, amsgrad, scale_by_amsgrad
from optimcore.transforms.backtracking_linesearch import (
    ScaleByBacktrackingLinesearchState,
    scale_by_backtracking_linesearch,
)
from optimcore.transforms.base import (
    AdaptiveGradClipState,
    AddDecayedWeightsState,
    ArrayTree,
    ClipByGlobalNormState,
    ClipState,
    EmptyState,
    GradientTransformation,
    GradientTransformationExtraArgs,
    OptState,
    Params,
    ScalarOrSchedule,
    ScaleByTrustRatioState,
    ScaleState,
    Schedule,
    TransformInitFn,
    TransformUpdateExtraArgsFn,
    TransformUpdateFn,
    Updates,
    apply_updates,
    init_empty_state,
    with_extra_args_support,
)
from optimcore.transforms.clipping import (
    clip,
    clip_by_block_norm,
    clip_by_block_rms,
    clip_by_global_norm,
)
from optimcore.transforms.combining import chain, named_chain, per_leaf
from optimcore.transforms.conditions import (
    ApplyIfFiniteState,
    ConditionallyMaskState,
    ConditionallyTransformState,
    MaybeUpdateState,
    apply_if_finite,
    conditionally_mask,
    conditionally_transform,
    maybe_update,
)
from optimcore.transforms.constraints import (
    NonNegativeParamsState,
    ZeroNansState,
    keep_params_nonnegative,
    zero_nans,
)
from optimcore.transforms.distance import scale_by_distance_over_gradients
from optimcore.transforms.flattening import flatten
from optimcore.transforms.injection import (
    InjectHyperparamsState,
    InjectStatefulHyperparamsState,
    WrappedSchedule,
    inject_hyperparams,
    inject_stateful_hyperparams,
)
from optimcore.transforms.lbfgs import ScaleByLBFGSState, lbfgs, scale_by_lbfgs
from optimcore.transforms.line import value_and_grad_from_state
from optimcore.transforms.lion import ScaleByLionState, lion, scale_by_lion
from optimcore.transforms.masking import MaskedNode, MaskedState, MaskOrFn, masked
from optimcore.transforms.momentum import EmaState, TraceState, ema, sgd, trace
from optimcore.transforms.monitoring import (
    MonitorState,
    SnapshotState,
    measure_with_ema,
    monitor,
    snapshot,
)
from optimcore.transforms.nadam import nadam, nadamw
from optimcore.transforms.noise import AddNoiseState, add_noise, noisy_sgd
from optimcore.transforms.normalizing import (
    centralize,
    normalize_by_update_norm,
    scale_by_param_block_norm,
    scale_by_param_block_rms,
)
from optimcore.transforms.novograd import ScaleByNovogradState, novograd, scale_by_novograd
from optimcore.transforms.optimistic import (
    optimistic_adam,
    optimistic_adam_v2,
    optimistic_gradient_descent,
    scale_by_optimistic_gradient,
)
from optimcore.transforms.partitioning import (
    MultiTransformState,
    PartitionState,
    freeze,
    multi_transform,
    partition,
    selective_transform,
)
from optimcore.transforms.per_example import (
    per_example_global_norm_clip,
    per_example_layer_norm_clip,
)
from optimcore.transforms.polyak import polyak_sgd, scale_by_polyak
from optimcore.transforms.radam import radam, scale_by_radam
from optimcore.transforms.rmsprop import (
    ScaleByRmsState,
    ScaleByRStdDevState,
    rmsprop,
    scale_by_rms,
    scale_by_stddev,
)
from optimcore.transforms.rprop import ScaleByRpropState, rprop, scale_by_rprop
from optimcore.transforms.scaling import (
    ScaleByScheduleState,
    identity,
    scale,
    scale_by_learning_rate,
    scale_by_schedule,
)
from optimcore.transforms.sign_sgd import scale_by_sign, sign_sgd, signum
from optimcore.transforms.slow_weights import LookaheadParams, LookaheadState, lookahead
from optimcore.transforms.sm3 import ScaleBySM3State, scale_by_sm3, sm3
from optimcore.transforms.stateless import set_to_zero, stateless, stateless_with_tree_map
from optimcore.transforms.trust_ratio import fromage, lamb, lars, scale_by_trust_ratio
from optimcore.transforms.unitwise import adaptive_grad_clip
from optimcore.transforms.weight_decay import add_decayed_weights
from optimcore.transforms.yogi import scale_by_yogi, yogi
from optimcore.transforms.zoom_linesearch import (
    ScaleByZoomLinesearchState,
    ZoomLinesearchInfo,
    scale_by_zoom_linesearch,
)
from optimcore.tree import (
    bias_correction,
    update_infinity_moment,
    update_moment,
    update_moment_per_elem_norm,
)
from optimcore.tree.norms import global_norm
from optimcore.tree_utils import tree_map_params
from optimcore.utilities.distributions import multi_normal
from optimcore.utilities.linear_algebra import matrix_inverse_pth_root, nnls, power_iteration
from optimcore.utilities.numerics import (
    safe_increment,
    safe_int32_increment,
    safe_norm,
    safe_root_mean_squares,
)
from optimcore.utilities.target_networks import incremental_update, periodic_update

__all__ = [
    "ASGD",
    "LAMB",
    "LBFGS",
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Adan",
    "AdaptiveGradClipState",
    "AddDecayedWeightsState",
    "AddNoiseState",
    "ApplyEvery",
    "ApplyIfFiniteState",
    "ArrayTree",
    "ClipByGlobalNormState",
    "ClipState",
    "ConditionallyMaskState",
    "ConditionallyTransformState",
    "DifferentiallyPrivateAggregateState",
    "EmaState",
    "EmptyState",
    "FactoredState",
    "GradientTransformation",
    "GradientTransformationExtraArgs",
    "InjectHyperparamsState",
    "InjectStatefulHyperparamsState",
    "Lion",
    "LookaheadParams",
    "LookaheadState",
    "MaskOrFn",
    "MaskedNode",
    "MaskedState",
    "MaybeUpdateState",
    "Momentum",
    "MonitorState",
    "MultiSteps",
    "MultiStepsState",
    "MultiTransformState",
    "Muon",
    "MuonAdamW",
    "NAdam",
    "NonNegativeParamsState",
    "OptState",
    "Optimizer",
    "Param",
    "Params",
    "PartitionState",
    "RAdam",
    "RMSprop",
    "Rprop",
    "ScalarOrSchedule",
    "ScaleByAdaDeltaState",
    "ScaleByAdamState",
    "ScaleByAdanState",
    "ScaleByAmsgradState",
    "ScaleByBacktrackingLinesearchState",
    "ScaleByBeliefState",
    "ScaleByLBFGSState",
    "ScaleByLionState",
    "ScaleByNovogradState",
    "ScaleByRStdDevState",
    "ScaleByRmsState",
    "ScaleByRpropState",
    "ScaleByRssState",
    "ScaleBySM3State",
    "ScaleByScheduleState",
    "ScaleByTrustRatioState",
    "ScaleByZoomLinesearchState",
    "ScaleState",
    "Schedule",
    "ShouldSkipUpdateFunction",
    "SnapshotState",
    "TraceState",
    "TransformInitFn",
    "TransformUpdateExtraArgsFn",
    "TransformUpdateFn",
    "Updates",
    "WrappedSchedule",
    "ZeroNansState",
    "ZoomLinesearchInfo",
    "adabelief",
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamaxw",
    "adamw",
    "adan",
    "adaptive_grad_clip",
    "add_decayed_weights",
    "add_noise",
    "amsgrad",
    "apply_every",
    "apply_if_finite",
    "apply_updates",
    "array_namespace",
    "assignment",
    "bias_correction",
    "call",
    "centralize",
    "chain",
    "clip",
    "clip_by_block_norm",
    "clip_by_block_rms",
    "clip_by_global_norm",
    "clip_grad_norm_",
    "clip_grad_value_",
    "compose_schedules",
    "cond",
    "conditionally_mask",
    "conditionally_transform",
    "constant_schedule",
    "contrib",
    "convex_kl_divergence",
    "cosine_decay_schedule",
    "cosine_distance",
    "cosine_onecycle_schedule",
    "cosine_similarity",
    "ctc_loss",
    "ctc_loss_with_forward_probs",
    "differentially_private_aggregate",
    "dpsgd",
    "ema",
    "exponential_decay",
    "flatten",
    "freeze",
    "fromage",
    "generalized_kl_divergence",
    "get_num_threads",
    "global_norm",
    "hinge_loss",
    "huber_loss",
    "identity",
    "incremental_update",
    "init_empty_state",
    "inject_hyperparams",
    "inject_stateful_hyperparams",
    "join_schedules",
    "keep_params_nonnegative",
    "kl_divergence",
    "l2_loss",
    "lamb",
    "lars",
    "lbfgs",
    "linear_onecycle_schedule",
    "linear_schedule",
    "lion",
    "load",
    "log_cosh",
    "lookahead",
    "losses",
    "lr_scheduler",
    "masked",
    "matrix_inverse_pth_root",
    "maybe_update",
    "measure_with_ema",
    "monitor",
    "monte_carlo",
    "multi_normal",
    "multi_transform",
    "nadam",
    "nadamw",
    "named_chain",
    "nnls",
    "noam_schedule",
    "noisy_sgd",
    "normalize_by_update_norm",
    "novograd",
    "ntxent",
    "optimistic_adam",
    "optimistic_adam_v2",
    "optimistic_gradient_descent",
    "partition",
    "per_example_global_norm_clip",
    "per_example_layer_norm_clip",
    "per_leaf",
    "periodic_update",
    "perturbations",
    "piecewise_constant_schedule",
    "piecewise_interpolate_schedule",
    "polyak_sgd",
    "polynomial_schedule",
    "power_iteration",
    "projected",
    "projections",
    "radam",
    "register_parameter_type",
    "rmsprop",
    "rprop",
    "safe_increment",
    "safe_int32_increment",
    "safe_norm",
    "safe_root_mean_squares",
    "safe_softmax_cross_entropy",
    "save",
    "scale",
    "scale_by_adadelta",
    "scale_by_adam",
    "scale_by_adamax",
    "scale_by_adan",
    "scale_by_amsgrad",
    "scale_by_backtracking_linesearch",
    "scale_by_belief",
    "scale_by_distance_over_gradients",
    "scale_by_factored_rms",
    "scale_by_lbfgs",
    "scale_by_learning_rate",
    "scale_by_lion",
    "scale_by_novograd",
    "scale_by_optimistic_gradient",
    "scale_by_param_block_norm",
    "scale_by_param_block_rms",
    "scale_by_polyak",
    "scale_by_radam",
    "scale_by_rms",
    "scale_by_rprop",
    "scale_by_rss",
    "scale_by_schedule",
    "scale_by_sign",
    "scale_by_sm3",
    "scale_by_stddev",
    "scale_by_trust_ratio",
    "scale_by_yogi",
    "scale_by_zoom_linesearch",
    "schedules",
    "second_order",
    "selective_transform",
    "set_num_threads",
    "set_to_zero",
    "sgd",
    "sgdr_schedule",
    "sigmoid_binary_cross_entropy",
    "sigmoid_focal_loss",
    "sign_sgd",
    "signum",
    "skip_large_updates",
    "skip_not_finite",
    "sm3",
    "smooth_labels",
    "snapshot",
    "softmax_cross_entropy",
    "softmax_cross_entropy_with_integer_labels",
    "squared_error",
    "stateless",
    "stateless_with_tree_map",
    "trace",
    "transforms",
    "tree",
    "tree_map_params",
    "tree_utils",
    "update_infinity_moment",
    "update_moment",
    "update_moment_per_elem_norm",
    "value_and_grad_from_state",
    "warmup_constant_schedule",
    "warmup_cosine_decay_schedule",
    "warmup_exponential_decay_schedule",
    "with_extra_args_support",
    "yogi",
    "zero_nans",
]

# Loaded on first use, which keeps them out of the start-up of every program.
_LAZY_MODULES = """assignment contrib losses lr_scheduler monte_carlo perturbations projections
second_order"""
_LAZY_MEMBERS = {
    "contrib": "DifferentiallyPrivateAggregateState differentially_private_aggregate dpsgd",
    "losses": """convex_kl_divergence cosine_distance cosine_similarity ctc_loss
        ctc_loss_with_forward_probs generalized_kl_divergence hinge_loss huber_loss kl_divergence
        l2_loss log_cosh ntxent safe_softmax_cross_entropy sigmoid_binary_cross_entropy
        sigmoid_focal_loss smooth_labels softmax_cross_entropy
        softmax_cross_entropy_with_integer_labels squared_error""",
    "projections": "projected",
}
_LAZY = {name: f"optimcore.{name}" for name in _LAZY_MODULES.split()} | {
    name: f"optimcore.{module}:{name}"
    for module, names in _LAZY_MEMBERS.items()
    for name in names.split()
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(_LAZY[name])


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
