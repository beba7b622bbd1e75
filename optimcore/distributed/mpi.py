"""mpi4py, and what the MPI beneath it can do."""

import ctypes
import os
from typing import Any

try:
    from mpi4py import MPI
except ImportError as error:
    raise TypeError(
        "comm must be a communicator of mpi4py, which is not installed; install the extra `mpi`"
    ) from error

__all__ = ["MPI", "checked_communicator", "reads_device_memory"]

_VARIABLE = "OPTIMCORE_CUDA_AWARE_MPI"


def checked_communicator(comm: Any) -> Any:
    """Return `comm` if it joins one group of processes, this one among them."""
    if not hasattr(comm, "Alltoallv") or comm == MPI.COMM_NULL or comm.Is_inter():
        raise TypeError(f"comm must be an mpi4py communicator such as MPI.COMM_WORLD, not {comm!r}")
    return comm


def reads_device_memory() -> bool:
    """Whether MPI can be given a GPU's buffers. One that cannot would crash, so doubt means no."""
    if text := os.environ.get(_VARIABLE, "").strip():
        if text not in ("0", "1"):
            raise ValueError(f"{_VARIABLE} must be 0 or 1, not {text!r}")
        return text == "1"
    try:
        # Open MPI and MPICH both have this extension, and mpi4py does not wrap it.
        return bool(ctypes.CDLL(MPI.__file__).MPIX_Query_cuda_support())
    except (AttributeError, OSError):
        return False
