"""Arrays of any library. The names here are those that a back end may use."""

from optimcore.arrays.bits import BLOCK_SIZE
from optimcore.arrays.cuda import readable, refuse_capture, upload
from optimcore.arrays.memory import extent, is_broadcast
from optimcore.arrays.overlap import Layout, overlapping
from optimcore.arrays.threads import get_num_threads

__all__ = [
    "BLOCK_SIZE",
    "Layout",
    "extent",
    "get_num_threads",
    "is_broadcast",
    "overlapping",
    "readable",
    "refuse_capture",
    "upload",
]
