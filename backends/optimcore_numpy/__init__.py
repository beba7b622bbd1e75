"""optimcore's back end for NumPy arrays: plans become LLVM code, run on a pool of threads."""

from optimcore_numpy.binder import can_read_objects
from optimcore_numpy.executable import NumpyBackend

__all__ = ["backend"]

if not can_read_objects():
    raise ImportError("this Python or NumPy does not lay out its objects as the kernels expect")

backend = NumpyBackend()
