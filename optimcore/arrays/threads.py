"""How many threads a fused step on the CPU may use."""

import os

from optimcore.arrays import validation

_VARIABLE = "OPTIMCORE_NUM_THREADS"
_chosen: int | None = None
_sharers = 1


def set_num_threads(count: int | None) -> None:
    """Set the most threads that a fused step uses; `None` restores the default.

    Results are the same for every count.
    """
    global _chosen
    _chosen = None if count is None else validation.whole("the number of threads", count, 1)


def get_num_threads() -> int:
    """Return the most threads that a fused step uses.

    The default is `OPTIMCORE_NUM_THREADS`, or else the number of CPUs this process may run on,
    divided among the MPI ranks that run on them too, and no more than `OMP_NUM_THREADS`.
    """
    if _chosen is not None:
        return _chosen
    if text := os.environ.get(_VARIABLE, "").strip():
        if not text.isdecimal() or int(text) < 1:
            raise ValueError(f"{_VARIABLE} must be a whole number, 1 or more, not {text!r}")
        return int(text)
    count = max(1, len(usable_cpus()) // _sharers)
    # OpenMP's variable may list a count for each level of nesting. A bad one is not ours to refuse.
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(count, int(limit) or count) if limit.isdecimal() else count


def usable_cpus() -> set[int]:
    """Return the CPUs that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def share_cpus_among(processes: int) -> None:
    """Lower the default, since that many processes will each start threads on these CPUs."""
    global _sharers
    _sharers = max(_sharers, processes)
