"""optax's losses for any array library, each with a gradient in closed form: `value_and_grad`."""

import lazy_loader

# __init__.pyi lists the public names. Each is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
