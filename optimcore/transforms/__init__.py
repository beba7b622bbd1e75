"""The mathematics: pure transformations of updates, one family a file."""

from optimcore.transforms.accumulation import (
    MultiSteps,
    MultiStepsState,
    ShouldSkipUpdateFunction,
    skip_large_updates,
    skip_not_finite,
)
from optimcore.transforms.clipping import clip, clip_by_block_rms, clip_by_global_norm
from optimcore.transforms.combining import chain, named_chain
from optimcore.transforms.conditions import (
    ApplyIfFiniteState,
    ConditionallyMaskState,
    ConditionallyTransformState,
    ConditionFn,
    apply_if_finite,
    conditionally_mask,
    conditionally_transform,
)
from optimcore.transforms.constraints import (
    NonNegativeParamsState,
    ZeroNansState,
    keep_params_nonnegative,
    zero_nans,
)
from optimcore.transforms.flattening import flatten
from optimcore.transforms.masking import MaskedNode, MaskedState, masked
from optimcore.transforms.momentum import EmaState, TraceState, ema, trace
from optimcore.transforms.monitoring import (
    MonitorState,
    SnapshotState,
    measure_with_ema,
    monitor,
    snapshot,
)
from optimcore.transforms.noise import AddNoiseState, add_noise
from optimcore.transforms.partitioning import PartitionState, freeze, partition, selective_transform
from optimcore.transforms.per_example import (
    per_example_global_norm_clip,
    per_example_layer_norm_clip,
)
from optimcore.transforms.unitwise import adaptive_grad_clip, unitwise_clip, unitwise_norm
from optimcore.transforms.weight_decay import add_decayed_weights

__all__ = [
    "AddNoiseState",
    "ApplyIfFiniteState",
    "ConditionFn",
    "ConditionallyMaskState",
    "ConditionallyTransformState",
    "EmaState",
    "MaskedNode",
    "MaskedState",
    "MonitorState",
    "MultiSteps",
    "MultiStepsState",
    "NonNegativeParamsState",
    "PartitionState",
    "ShouldSkipUpdateFunction",
    "SnapshotState",
    "TraceState",
    "ZeroNansState",
    "adaptive_grad_clip",
    "add_decayed_weights",
    "add_noise",
    "apply_if_finite",
    "chain",
    "clip",
    "clip_by_block_rms",
    "clip_by_global_norm",
    "conditionally_mask",
    "conditionally_transform",
    "ema",
    "flatten",
    "freeze",
    "keep_params_nonnegative",
    "masked",
    "measure_with_ema",
    "monitor",
    "named_chain",
    "partition",
    "per_example_global_norm_clip",
    "per_example_layer_norm_clip",
    "selective_transform",
    "skip_large_updates",
    "skip_not_finite",
    "snapshot",
    "trace",
    "unitwise_clip",
    "unitwise_norm",
    "zero_nans",
]
