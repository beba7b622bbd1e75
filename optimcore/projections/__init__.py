"""The nearest point of a set, for a tree taken as one vector, and a rule that stays in the set.

The first argument is the point to project, and the `scale` of a ball or a sphere is its radius.
Each leaf keeps its shape, its library and its floating dtype.
"""

import lazy_loader

# __init__.pyi lists the public names. Each is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
