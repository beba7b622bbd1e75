"""Gradient optimizers for plain arrays: written once, run as fused kernels.

Classes have PyTorch's names and numbers, and lower-case functions have optax's.
"""

from optimcore import schedules, tree
from optimcore.control import call, cond
from optimcore.namespace import array_namespace
from optimcore.optimizers.classes import (
    SGD,
    Adadelta,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    Momentum,
    NAdam,
    RMSprop,
)
from optimcore.optimizers.optimizer import Optimizer
from optimcore.param import Param
from optimcore.schedules import (
    constant_schedule,
    cosine_decay_schedule,
    join_schedules,
    linear_schedule,
    polynomial_schedule,
    warmup_cosine_decay_schedule,
)
from optimcore.threads import get_num_threads, set_num_threads
from optimcore.transforms.adadelta import ScaleByAdaDeltaState, adadelta, scale_by_adadelta
from optimcore.transforms.adagrad import ScaleByRssState, adagrad, scale_by_rss
from optimcore.transforms.adam import ScaleByAdamState, adam, adamw, scale_by_adam
from optimcore.transforms.adamax import adamax, scale_by_adamax
from optimcore.transforms.amsgrad import ScaleByAmsgradState, amsgrad, scale_by_amsgrad
from optimcore.transforms.base import (
    EmptyState,
    GradientTransformation,
    GradientTransformationExtraArgs,
    ScalarOrSchedule,
    Schedule,
    apply_updates,
    with_extra_args_support,
)
from optimcore.transforms.clipping import clip, clip_by_global_norm, global_norm
from optimcore.transforms.combining import chain, per_leaf
from optimcore.transforms.lion import ScaleByLionState, lion, scale_by_lion
from optimcore.transforms.masking import MaskedNode, MaskedState, MaskOrFn, masked
from optimcore.transforms.momentum import EmaState, TraceState, ema, sgd, trace
from optimcore.transforms.rmsprop import (
    ScaleByRmsState,
    ScaleByRStdDevState,
    rmsprop,
    scale_by_rms,
    scale_by_stddev,
)
from optimcore.transforms.scaling import (
    ScaleByScheduleState,
    identity,
    scale,
    scale_by_learning_rate,
    scale_by_schedule,
)
from optimcore.transforms.trust_ratio import lamb, scale_by_trust_ratio
from optimcore.transforms.weight_decay import add_decayed_weights

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "EmaState",
    "EmptyState",
    "GradientTransformation",
    "GradientTransformationExtraArgs",
    "MaskOrFn",
    "MaskedNode",
    "MaskedState",
    "Momentum",
    "NAdam",
    "Optimizer",
    "Param",
    "RMSprop",
    "ScalarOrSchedule",
    "ScaleByAdaDeltaState",
    "ScaleByAdamState",
    "ScaleByAmsgradState",
    "ScaleByLionState",
    "ScaleByRStdDevState",
    "ScaleByRmsState",
    "ScaleByRssState",
    "ScaleByScheduleState",
    "Schedule",
    "TraceState",
    "adadelta",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "add_decayed_weights",
    "amsgrad",
    "apply_updates",
    "array_namespace",
    "call",
    "chain",
    "clip",
    "clip_by_global_norm",
    "cond",
    "constant_schedule",
    "cosine_decay_schedule",
    "ema",
    "get_num_threads",
    "global_norm",
    "identity",
    "join_schedules",
    "lamb",
    "linear_schedule",
    "lion",
    "masked",
    "per_leaf",
    "polynomial_schedule",
    "rmsprop",
    "scale",
    "scale_by_adadelta",
    "scale_by_adam",
    "scale_by_adamax",
    "scale_by_amsgrad",
    "scale_by_learning_rate",
    "scale_by_lion",
    "scale_by_rms",
    "scale_by_rss",
    "scale_by_schedule",
    "scale_by_stddev",
    "scale_by_trust_ratio",
    "schedules",
    "set_num_threads",
    "sgd",
    "trace",
    "tree",
    "warmup_cosine_decay_schedule",
    "with_extra_args_support",
]
