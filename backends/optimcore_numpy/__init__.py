"""optimcore's back end for NumPy arrays: plans become LLVM code, run on a pool of threads."""

from optimcore_numpy.executable import NumpyBackend

__all__ = ["backend"]

backend = NumpyBackend()
