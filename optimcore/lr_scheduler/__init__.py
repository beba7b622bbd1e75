"""PyTorch's scheduler classes, with its arguments and numbers.

A scheduler sets `optimizer.param_groups[i]["lr"]` each time that you call its `step`, so the
optimizer's rate must be a number. Where the rate depends only on the number of updates, it is
simpler to pass one of `optimcore.schedules` as `lr`.
"""

from optimcore.lr_scheduler.base import LRScheduler
from optimcore.lr_scheduler.combining import ChainedScheduler, SequentialLR
from optimcore.lr_scheduler.cosine import CosineAnnealingLR, CosineAnnealingWarmRestarts
from optimcore.lr_scheduler.cycles import CyclicLR, OneCycleLR
from optimcore.lr_scheduler.factors import (
    ConstantLR,
    ExponentialLR,
    LinearLR,
    MultiStepLR,
    PolynomialLR,
    StepLR,
)
from optimcore.lr_scheduler.functions import LambdaLR, MultiplicativeLR
from optimcore.lr_scheduler.plateau import ReduceLROnPlateau

__all__ = [
    "ChainedScheduler",
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "CyclicLR",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "MultiplicativeLR",
    "OneCycleLR",
    "PolynomialLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
]
