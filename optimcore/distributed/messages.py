"""The large messages: MPI's collectives, on vectors in host or device memory.

They carry bytes, so that any dtype can travel. Each sum is made by one rank, in the order of the
ranks, and the others get a copy: that is what keeps all of them equal to the last bit.
"""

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
        rank, size, place = self.ranks.rank, self.ranks.size, place_of(vector)
        own = counts[rank]
        received = self.scratch("received", place, own * (size - 1), vector.dtype)
        from_each = self._but_own([own] * size)
        source, target = self._readable(vector, "source"), self._writable(received)
        self._all_to_all(
            source, self._but_own(counts), starts, target, from_each, offsets(from_each)
        )
        self._deliver(target, received)
        terms = [received[other * own : (other + 1) * own] for other in range(size - 1)]
        terms.insert(rank, vector[starts[rank] : starts[rank] + own])
        place.xp.add(terms[0], terms[1] if size > 1 else 0, out=out)
        for term in terms[2:]:
            out += term

    def all_gather(self, vector: Array, counts: list[int], starts: list[int]) -> None:
        """Each rank has a run of `vector`. Fill in those of the others."""
        rank, size, whole = self.ranks.rank, self.ranks.size, self._readable(vector, "target")
        own = whole[starts[rank] : starts[rank] + counts[rank]]
        to_each = self._but_own([len(own)] * size)
        self._all_to_all(own, to_each, [0] * size, whole, self._but_own(counts), starts)
        self._deliver(whole, vector)

    def _but_own(self, counts: list[int]) -> list[int]:
        return [0 if rank == self.ranks.rank else count for rank, count in enumerate(counts)]

    def _all_to_all(self, *sides: Any) -> None:
        """Take a vector, counts and starts to send, and the same to receive.

        With MPICH, this beats `Reduce_scatter` and `Allgatherv` at their own work.
        """
        self.ranks.comm.Alltoallv(_in_bytes(*sides[:3]), _in_bytes(*sides[3:]))

    def _readable(self, vector: Array, purpose: str) -> Array:
        place = place_of(vector)
        if self._is_staged(place):
            return vector.get(out=self.scratch(purpose, HOST, len(vector), vector.dtype))
        _wait_for(place)
        return vector

    def _writable(self, vector: Array) -> Array:
        is_staged = self._is_staged(place_of(vector))
        return self.scratch("target", HOST, len(vector), vector.dtype) if is_staged else vector

    def _deliver(self, written: Array, vector: Array) -> None:
        if written is not vector:
            vector.set(written)
            _wait_for(place_of(vector))  # The next message will fill the same scratch.


def _in_bytes(vector: Array, counts: list[int], starts: list[int]) -> list[Any]:
    size = vector.dtype.itemsize
    return [vector.view(np.uint8), [n * size for n in counts], [n * size for n in starts], MPI.BYTE]


def _wait_for(place: Place) -> None:
    """MPI knows nothing of a device's streams."""
    if place is not HOST:
        place.xp.cuda.get_current_stream().synchronize()
