"""The OptimizerV2 interface of tf-keras's `optimizers.legacy`, with its numbers."""

from optimcore.compat.keras.base import OptimizerV2
from optimcore.compat.keras.classes import SGD, Adam, RMSprop

Optimizer = OptimizerV2

__all__ = ["SGD", "Adam", "Optimizer", "OptimizerV2", "RMSprop"]
