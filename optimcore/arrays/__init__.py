"""Arrays of any library. The names here are those that a back end may use."""

from optimcore.arrays.memory import extent, is_broadcast
from optimcore.arrays.threads import get_num_threads

__all__ = ["extent", "get_num_threads", "is_broadcast"]
