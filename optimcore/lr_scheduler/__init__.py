"""PyTorch's scheduler classes, with its arguments and numbers.

A scheduler sets `optimizer.param_groups[i]["lr"]` each time that you call its `step`, so the
optimizer's rate must be a number. Where the rate depends only on the number of updates, it is
simpler to pass one of `optimcore.schedules` as `lr`. `LRScheduler` describes `last_epoch`.
"""

import lazy_loader

# __init__.pyi lists the public names. Each is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
