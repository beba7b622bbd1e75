"""Every optimizer class as a `torch.optim.Optimizer`, with PyTorch's `state_dict` layout.

`AdamW` here is `class AdamW(Optimizer, optimcore.AdamW)` with an empty body, and so is each of the
others. They take the arguments of the classes that they are named after.
"""

import importlib
import pkgutil
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import optimcore
from optimcore.compat.torch.optimizer import Optimizer as Optimizer
from optimcore.optimizers import classes
from optimcore.optimizers.classes.base import FixedRuleOptimizer

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...


def _public_classes() -> Iterator[type]:
    for found in pkgutil.iter_modules(classes.__path__, f"{classes.__name__}."):
        for name, value in vars(importlib.import_module(found.name)).items():
            is_optimizer = isinstance(value, type) and issubclass(value, FixedRuleOptimizer)
            if is_optimizer and name in dir(optimcore) and value.__module__ == found.name:
                yield value


_CLASSES = {
    x.__name__: type(x.__name__, (Optimizer, x), {"__module__": __name__, "__doc__": x.__doc__})
    for x in _public_classes()
}
globals().update(_CLASSES)

__all__ = ["Optimizer"]
__all__.extend(_CLASSES)
