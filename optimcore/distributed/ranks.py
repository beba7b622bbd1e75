"""How the ranks agree, so that an error on one is raised on all and none is left waiting.

Every collective operation opens with the same small message. Ranks that have fallen out of step,
say one in `save` and another in `step`, therefore meet there and find out.
"""

import contextlib
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from optimcore.arrays import threads
from optimcore.distributed import mpi
from optimcore.distributed.mpi import MPI

_MOST_LISTED = 4


class SpoiledWindow(ValueError):
    """An earlier micro-batch failed. It outranks other errors, since all ranks must act on it."""


class Summary:
    """Invariants that seldom change, which an agreement compares by their checksum."""

    def __init__(self, invariants: dict[str, Any]) -> None:
        self.invariants, self._digest = invariants, str(_digest(invariants))

    def __repr__(self) -> str:
        return self._digest


class _Failure(NamedTuple):
    """An error as plain values, since not every exception survives pickling."""

    kind: type[Exception]
    message: str
    errno: int | None

    @classmethod
    def of(cls, error: Exception) -> "_Failure":
        for kind in (SpoiledWindow, ValueError, TypeError, OSError):
            if isinstance(error, kind):
                return cls(kind, str(error), getattr(error, "errno", None))
        return cls(RuntimeError, f"{type(error).__name__}: {error}", None)

    def on_rank(self, rank: int) -> Exception:
        message = f"on rank {rank}: {self.message}"
        return self.kind(message) if self.errno is None else self.kind(self.errno, message)


class Ranks:
    """A communicator, and this process's place in it. Every method is collective."""

    def __init__(self, comm: Any) -> None:
        self.comm = mpi.checked_communicator(comm)
        self.rank: int = comm.Get_rank()
        self.size: int = comm.Get_size()

    def agree(self, invariants: dict[str, Any], error: Exception | None = None) -> None:
        """Raise on every rank, if one has an error or if their invariants differ."""
        digest = _digest(invariants)
        header = np.array([error is not None, digest, -digest], np.int64)
        self.comm.Allreduce(MPI.IN_PLACE, header, MPI.MAX)
        if header[0]:
            failures = self.comm.allgather(None if error is None else _Failure.of(error))
            failed = [rank for rank, failure in enumerate(failures) if failure]
            rank = min(failed, key=lambda rank: failures[rank].kind is not SpoiledWindow)
            if error is not None and failures[self.rank].kind is failures[rank].kind:
                raise error
            raise failures[rank].on_rank(rank) from error
        if header[1] != -header[2]:
            raise ValueError(_differences(self.comm.allgather(_spelled_out(invariants))))

    @contextlib.contextmanager
    def together(self, call: str) -> Iterator[dict[str, Any]]:
        """Run a block that sends nothing, and then `agree` on the invariants that it has added."""
        invariants = {"the call": call}
        try:
            yield invariants
        except Exception as error:
            self.agree(invariants, error)
        self.agree(invariants)

    def total(self, values: Any) -> NDArray[np.float64]:
        """Return the sum of each rank's few numbers."""
        total = np.array(values, np.float64)
        self.comm.Allreduce(MPI.IN_PLACE, total, MPI.SUM)
        return total

    def rows(self, vector: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return each rank's few numbers."""
        rows = np.empty((self.size, len(vector)))
        self.comm.Allgather(vector, rows)
        return rows

    def share_cpus(self) -> None:
        """Keep the ranks of one machine from each starting a thread on every core."""
        machine, cpus = here = MPI.Get_processor_name(), threads.usable_cpus()
        others = self.comm.allgather(here)
        threads.share_cpus_among(sum(1 for name, used in others if name == machine and used & cpus))


def _digest(invariants: dict[str, Any]) -> int:
    return zlib.crc32(ascii(sorted(invariants.items())).encode())


def _spelled_out(invariants: dict[str, Any]) -> dict[str, str]:
    spelled: dict[str, str] = {}
    for name, value in invariants.items():
        spelled |= (
            _spelled_out(value.invariants) if isinstance(value, Summary) else {name: str(value)}
        )
    return spelled


def _differences(invariants: list[dict[str, str]]) -> str:
    found = []
    for name in dict.fromkeys(name for own in invariants for name in own):
        values = [own.get(name, "absent") for own in invariants]
        if rank := next((rank for rank, value in enumerate(values) if value != values[0]), 0):
            found.append(
                f"{name} is {values[0]:.200} on rank 0 and {values[rank]:.200} on rank {rank}"
            )
            if name == "the call":
                break
    more = f"; and {len(found) - _MOST_LISTED} more" if len(found) > _MOST_LISTED else ""
    return (
        f"the ranks differ: {'; '.join(found[:_MOST_LISTED])}{more}. Every rank must make the "
        "same calls, with the same parameters and settings."
    )
