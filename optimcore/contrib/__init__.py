"""Newer and less settled rules, as in `optax.contrib`."""

from optimcore.contrib._galore import GaLoreDimensionNumbers, GaLoreState, galore, scale_by_galore
from optimcore.contrib.acprop import acprop, scale_by_acprop
from optimcore.contrib.ademamix import (
    ScaleByAdemamixState,
    ScaleBySimplifiedAdEMAMixState,
    ademamix,
    scale_by_ademamix,
    scale_by_simplified_ademamix,
    simplified_ademamix,
)
from optimcore.contrib.adopt import adopt, scale_by_adopt
from optimcore.contrib.cocob import COCOBState, cocob, scale_by_cocob
from optimcore.contrib.complex_parts import SplitRealAndImaginaryState, split_real_and_imaginary
from optimcore.contrib.d_adaptation import DAdaptAdamWState, ProdigyState, dadapt_adamw, prodigy
from optimcore.contrib.dog import DoGState, DoWGState, dog, dowg
from optimcore.contrib.madgrad import MadgradState, madgrad, scale_by_madgrad
from optimcore.contrib.mechanic import MechanicState, mechanize
from optimcore.contrib.momo import MomoAdamState, MomoState, momo, momo_adam
from optimcore.contrib.plateau import ReduceLROnPlateauState, reduce_on_plateau
from optimcore.contrib.privacy import (
    DifferentiallyPrivateAggregateState,
    differentially_private_aggregate,
    dpsgd,
)
from optimcore.contrib.sam import NormalizeState, SAMState, normalize, sam
from optimcore.contrib.schedule_free import (
    ScheduleFreeState,
    schedule_free,
    schedule_free_adamw,
    schedule_free_eval_params,
    schedule_free_sgd,
)
from optimcore.contrib.sophia import (
    HutchinsonState,
    SophiaState,
    hutchinson_estimator_diag_hessian,
    sophia,
)
from optimcore.transforms.muon import MuonDimensionNumbers, MuonState, muon, scale_by_muon

__all__ = [
    "COCOBState",
    "DAdaptAdamWState",
    "DifferentiallyPrivateAggregateState",
    "DoGState",
    "DoWGState",
    "GaLoreDimensionNumbers",
    "GaLoreState",
    "HutchinsonState",
    "MadgradState",
    "MechanicState",
    "MomoAdamState",
    "MomoState",
    "MuonDimensionNumbers",
    "MuonState",
    "NormalizeState",
    "ProdigyState",
    "ReduceLROnPlateauState",
    "SAMState",
    "ScaleByAdemamixState",
    "ScaleBySimplifiedAdEMAMixState",
    "ScheduleFreeState",
    "SophiaState",
    "SplitRealAndImaginaryState",
    "acprop",
    "ademamix",
    "adopt",
    "cocob",
    "dadapt_adamw",
    "differentially_private_aggregate",
    "dog",
    "dowg",
    "dpsgd",
    "galore",
    "hutchinson_estimator_diag_hessian",
    "madgrad",
    "mechanize",
    "momo",
    "momo_adam",
    "muon",
    "normalize",
    "prodigy",
    "reduce_on_plateau",
    "sam",
    "scale_by_acprop",
    "scale_by_ademamix",
    "scale_by_adopt",
    "scale_by_cocob",
    "scale_by_galore",
    "scale_by_madgrad",
    "scale_by_muon",
    "scale_by_simplified_ademamix",
    "schedule_free",
    "schedule_free_adamw",
    "schedule_free_eval_params",
    "schedule_free_sgd",
    "simplified_ademamix",
    "sophia",
    "split_real_and_imaginary",
]
