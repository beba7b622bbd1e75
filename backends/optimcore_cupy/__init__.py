"""optimcore's back end for CuPy arrays: plans become CUDA kernels, compiled by NVRTC."""

from optimcore_cupy.executable import CupyBackend

__all__ = ["backend"]

backend = CupyBackend()
