"""Gradient optimizers for plain arrays: written once, run as fused kernels.

Classes have PyTorch's names and numbers, and lower-case functions have optax's.
`PerParameterOptimizer` describes the arguments that the classes share.
"""

import sys

import lazy_loader

from optimcore.optimizers.upgrade import OldModules

__version__ = "0.2.0"

# __init__.pyi lists the public names. Each is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

sys.meta_path.append(OldModules())
