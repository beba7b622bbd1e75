"""The large messages: MPI's collectives, on vectors in host or device memory.

They carry bytes, so that any dtype can travel. Each sum is made by one rank, in the order of the
ranks, and the others get a copy: that is what keeps all of them equal to the last bit.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from optimcore.arrays.memory import HOST, Place, place_of
from optimcore.arrays.namespace import Array
from optimcore.distributed import mpi
from optimcore.distributed.mpi import MPI
from optimcore.distributed.partition import offsets
from optimcore.distributed.ranks import Ranks

_MOST_BYTES = 2**31 - 1
"""Before MPI 4, counts and offsets are C ints."""

_USUAL_BYTES = 2**22
"""Within a machine, a bucket of this size is packed, sent and summed without leaving the cache."""

_LEAST_BYTES_A_RANK = 2**18
"""With many ranks a bucket grows, so that latency stays a small part of each rank's share."""


class Messages:
    """Collective operations on vectors.

    Attributes:
        most_bytes: The most that one message should hold.
        large_tensor: The elements from which a tensor is worth messages of its own.
    """

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        usual = max(_USUAL_BYTES, _LEAST_BYTES_A_RANK * ranks.size)
        self.most_bytes, self.large_tensor = min(usual, _MOST_BYTES), usual // 16
        self._sends_from_device = mpi.reads_device_memory()
        self._scratch: dict[tuple[str, Place], Array] = {}

    def reaches(self, place: Place, span_bytes: int) -> bool:
        """Whether MPI itself can pick pieces out of that much memory there."""
        return span_bytes <= _MOST_BYTES and not self._is_staged(place)

    def _is_staged(self, place: Place) -> bool:
        return place is not HOST and not self._sends_from_device

    def scratch(self, purpose: str, place: Place, size: int, dtype: Any) -> Array:
        """Return a vector that is overwritten by the next call for the same purpose."""
        wanted = size * dtype.itemsize
        held = self._scratch.get((purpose, place))
        if held is None or len(held) < wanted:
            held = self._scratch[purpose, place] = place.empty((wanted,), np.uint8)
        return held[:wanted].view(dtype)

    def broadcast(self, vector: np.ndarray[Any, Any]) -> None:
        """Overwrite a NumPy vector of any length with rank 0's."""
        data = vector.view(np.uint8)
        for start in range(0, len(data), self.most_bytes):
            self.ranks.comm.Bcast(data[start : start + self.most_bytes])

    def reduce_scatter(
        self, vector: Array, counts: list[int], starts: list[int], out: Array
    ) -> None:
        """Each rank has a run of `vector`. Put the sum of this one's, over all ranks, in `out`."""
        with self._staged(vector, out) as (source, target):
            rank, size, place = self.ranks.rank, self.ranks.size, place_of(source)
            own = counts[rank]
            received = self.scratch("received", place, own * (size - 1), source.dtype)
            from_each = self._but_own([own] * size)
            self._all_to_all(
                source, self._but_own(counts), starts, received, from_each, offsets(from_each)
            )
            terms = [received[other * own : (other + 1) * own] for other in range(size - 1)]
            terms.insert(rank, source[starts[rank] : starts[rank] + own])
            place.xp.add(terms[0], terms[1] if size > 1 else 0, out=target)
            for term in terms[2:]:
                target += term

    def all_reduce(self, vector: Array, counts: list[int], starts: list[int], out: Array) -> None:
        """Put the sums of all runs of `vector` in `out`, one after another."""
        rank, packed = self.ranks.rank, offsets(counts)
        with self._staged(vector, out) as (source, target):
            self.reduce_scatter(source, counts, starts, target[packed[rank] :][: counts[rank]])
            self.all_gather(target, counts, packed)

    def all_gather(self, vector: Array, counts: list[int], starts: list[int]) -> None:
        """Each rank has a run of `vector`. Fill in those of the others."""
        rank, size = self.ranks.rank, self.ranks.size
        run = slice(starts[rank], starts[rank] + counts[rank])
        with self._staged(vector[run], vector) as (own, whole):
            to_each = self._but_own([len(own)] * size)
            self._all_to_all(own, to_each, [0] * size, whole, self._but_own(counts), starts)
            if whole is not vector:
                whole[run] = own

    def _but_own(self, counts: list[int]) -> list[int]:
        return [0 if rank == self.ranks.rank else count for rank, count in enumerate(counts)]

    def _all_to_all(self, *sides: Any) -> None:
        """Take a vector, counts and starts to send, and the same to receive.

        With MPICH, this beats `Reduce_scatter` and `Allgatherv` at their own work.
        """
        _wait_for(place_of(sides[0]))
        self.ranks.comm.Alltoallv(_in_bytes(*sides[:3]), _in_bytes(*sides[3:]))

    @contextlib.contextmanager
    def _staged(self, source: Array, target: Array) -> Iterator[tuple[Array, Array]]:
        """Give the block vectors that MPI can reach, for one download and one upload at most."""
        place = place_of(source)
        if not self._is_staged(place):
            yield source, target
            return
        written = self._pinned("target", target)
        yield source.get(out=self._pinned("source", source)), written
        target.set(written)
        _wait_for(place)  # The next message will fill the same memory.

    def _pinned(self, purpose: str, like: Array) -> Array:
        """As `scratch`, in host memory that a device copies to and from directly."""
        held = self._scratch.get((purpose, HOST))
        if held is None or len(held) < like.nbytes:
            memory = place_of(like).xp.cuda.alloc_pinned_memory(max(like.nbytes, 1))
            self._scratch[purpose, HOST] = np.frombuffer(memory, np.uint8)
        return self.scratch(purpose, HOST, len(like), like.dtype)


def _in_bytes(vector: Array, counts: list[int], starts: list[int]) -> list[Any]:
    size = vector.dtype.itemsize
    return [vector.view(np.uint8), [n * size for n in counts], [n * size for n in starts], MPI.BYTE]


def _wait_for(place: Place) -> None:
    """MPI knows nothing of a device's streams."""
    if place is not HOST:
        place.xp.cuda.get_current_stream().synchronize()
