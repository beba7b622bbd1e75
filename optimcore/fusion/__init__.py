"""The engine: trace a step into a graph, cut it into a plan, and run the plan on a back end.

The names here are all that a back end sees.
"""

import lazy_loader

# __init__.pyi lists the public names. Each is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
