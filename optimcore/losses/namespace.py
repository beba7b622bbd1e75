"""The namespace that losses compute with. On a small batch, wrappers cost more than arithmetic."""

from typing import Any

import numpy as np

from optimcore.arrays.namespace import ELEMENTWISE, Array, array_namespace


def _reduction(reduce: Any) -> Any:
    return lambda x, axis=None, keepdims=False: reduce(x, axis, None, None, keepdims)


class _BareNumPy:
    """NumPy's compiled functions, with little Python around them."""

    def __init__(self) -> None:
        vars(self).update({name: getattr(np, name) for name in ELEMENTWISE})
        self.sum, self.max = _reduction(np.add.reduce), _reduction(np.maximum.reduce)

    def __getattr__(self, name: str) -> Any:
        return vars(self).setdefault(name, getattr(np, name))


_BARE_NUMPY = _BareNumPy()


def namespace_of(array: Array) -> Any:
    """Return the library of `array`. Unlike a rule's, its functions must be given some array."""
    return _BARE_NUMPY if type(array) is np.ndarray else array_namespace(array)


def is_known_to_be(truth: bool, flags: Array) -> bool:
    """Whether all `flags` equal `truth`. Only NumPy's are looked at, since that is almost free."""
    return type(flags) is np.ndarray and (not truth) not in flags.tobytes()
