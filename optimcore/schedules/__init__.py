"""Schedules: pure functions of a count, which is 0 at the first step.

They take a Python integer, an array of counts, or a count traced by JAX. Each is an object rather
than a closure, so that an optimizer that holds one can be pickled and printed.
"""

import lazy_loader

# __init__.pyi lists the public names. Each is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
