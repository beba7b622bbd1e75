"""Many tensors as a few large messages."""

import math
from typing import Any

import numpy as np

from optimcore.arrays.memory import HOST, Place, numpy_dtype, to_numpy
from optimcore.arrays.namespace import Array, dtype_name
from optimcore.distributed import partition
from optimcore.distributed.messages import Messages
from optimcore.distributed.partition import Window, length, offsets
from optimcore.fusion.plan.sharding import Part
from optimcore.params.checks import Spec


class _Bucket:
    """One message.

    Attributes:
        result: Where its sum goes: all of it, or if the state is sharded this rank's share.
        starts: Where each rank's share starts, once the pieces are packed.
        span: If the pieces can be sent from within one tensor, the elements that they cover.
        starts_in_span: Where each rank's share then starts.
    """

    def __init__(self, window: Window, place: Place, result: Array, messages: Messages) -> None:
        self.pieces, self.counts = pieces, counts = window
        self.place, self.result, self.starts = place, result, offsets(counts)
        self.packed_at = offsets([stop - start for _, start, stop in pieces])
        span = Part(pieces[0].owner, pieces[0].start, pieces[-1].stop)
        is_one_tensor = all(piece.owner == span.owner for piece in pieces)
        reaches = messages.reaches(place, span.shape[0] * result.dtype.itemsize)
        self.span = span if is_one_tensor and reaches else None
        skipped = {
            at: piece.start - span.start for at, piece in zip(self.packed_at, pieces, strict=True)
        }
        self.starts_in_span = [skipped.get(start, start) for start in self.starts]

    def within(self, arrays: list[Array], dtype: Any) -> Array:
        """Return the span, if it is there to be sent as it is."""
        if self.span is None:
            return None
        array = arrays[self.span.owner]
        return self.span.of(array) if array.dtype == dtype and array.flags.c_contiguous else None


class Buckets:
    """Sums gradients over the ranks, into memory of its own.

    Args:
        messages: The way to the other ranks.
        specs: The parameters.
        cuts: As `FlatState.cuts`. With them, each rank gets only its part of each sum.
    """

    def __init__(self, messages: Messages, specs: list[Spec], cuts: list[list[int]]) -> None:
        self._messages, self._specs, self._cuts = messages, specs, cuts
        self._sizes = [math.prod(spec.shape) for spec in specs]
        self._buckets: list[_Bucket] = []
        self._sums: list[Array] = [None] * len(specs)
        self._zeros: list[Array] = [None] * len(specs)
        kinds: dict[int, Any] = {i: (x.place, dtype_name(x.dtype)) for i, x in enumerate(specs)}
        for line in partition.lines(kinds, self._sizes, messages.large_tensor):
            place, name = kinds[line[0]]
            # 16 bits would round each partial sum, and overflow.
            dtype = numpy_dtype("float32" if name.endswith("float16") else name)
            self._add(line, place if place.library == "cupy" else HOST, dtype)
        pieces = (piece for bucket in self._buckets for piece in bucket.pieces)
        self._in_pieces = {p.owner for p in pieces if p.shape != (self._sizes[p.owner],)}
        self._foreign = [i for i, x in enumerate(specs) if x.place.library not in ("numpy", "cupy")]

    def _add(self, line: list[int], place: Place, dtype: Any) -> None:
        rank, size, cuts = self._messages.ranks.rank, self._messages.ranks.size, self._cuts
        share = max(1, self._messages.most_bytes // dtype.itemsize // size)
        if cuts:
            parts = [[Part(i, *cuts[i][r : r + 2]) for i in line] for r in range(size)]
            held, windows = parts[rank], partition.sharded_windows(parts, share)
        else:
            held = [Part(i, 0, self._sizes[i]) for i in line]
            windows = partition.windows(held, size, share)
        memory, zero = place.empty((length(held),), dtype), place.zeros((1,), dtype)
        for i, view in zip(line, _split(memory, [part.shape[0] for part in held]), strict=True):
            self._sums[i] = view if cuts else view.reshape(self._specs[i].shape)
            self._zeros[i] = place.xp.broadcast_to(zero, (self._sizes[i],))
        results = _split(memory, [counts[rank] if cuts else sum(counts) for _, counts in windows])
        for window, result in zip(windows, results, strict=True):
            self._buckets.append(_Bucket(window, place, result, self._messages))

    def __len__(self) -> int:
        return len(self._buckets)

    @np.errstate(all="ignore")
    def sum(
        self, gradients: list[Array], earlier: list[Array] | None, scale: float, weight: float = 1.0
    ) -> list[Array]:
        """Return the sums of `weight * gradients + scale * earlier`, in which `None` is zero.

        They are overwritten by the next call.
        """
        messages = self._messages
        gradients, earlier = self._sources(gradients), earlier and self._sources(earlier)
        for bucket in self._buckets:
            result, counts, starts = bucket.result, bucket.counts, bucket.starts_in_span
            with bucket.place.activated():
                if (
                    earlier
                    or weight != 1
                    or (vector := bucket.within(gradients, result.dtype)) is None
                ):
                    vector, starts = self._packed(bucket, gradients, "packed"), bucket.starts
                if weight != 1:
                    vector *= weight
                if earlier:
                    more = self._packed(bucket, earlier, "received")
                    vector += (
                        more if scale == 1 else bucket.place.xp.multiply(more, scale, out=more)
                    )
                reduce = messages.reduce_scatter if self._cuts else messages.all_reduce
                reduce(vector, counts, starts, result)
        sums = list(self._sums)
        for position in self._foreign:
            sums[position] = self._specs[position].place.copy(sums[position])
        return sums

    def share_parts(self, vectors: list[Array]) -> None:
        """Complete flat tensors, of which each rank has filled in its own part."""
        messages, rank = self._messages, self._messages.ranks.rank
        for bucket in self._buckets:
            counts, dtype = bucket.counts, vectors[bucket.pieces[0].owner].dtype
            with bucket.place.activated():
                if (span := bucket.within(vectors, dtype)) is not None:
                    messages.all_gather(span, counts, bucket.starts_in_span)
                    continue
                whole = messages.scratch("packed", bucket.place, sum(counts), dtype)
                first, last = bucket.starts[rank], bucket.starts[rank] + counts[rank]
                placed = list(zip(bucket.pieces, bucket.packed_at, strict=True))
                if own := [vectors[i][a:b] for (i, a, b), at in placed if first <= at < last]:
                    bucket.place.xp.concatenate(own, out=whole[first:last])
                messages.all_gather(whole, counts, bucket.starts)
                for (i, start, stop), at in placed:
                    if not first <= at < last:
                        vectors[i][start:stop] = whole[at : at + stop - start]

    def _sources(self, arrays: list[Array]) -> list[Array]:
        arrays = [zero if x is None else x for x, zero in zip(arrays, self._zeros, strict=True)]
        for position in self._foreign:
            arrays[position] = to_numpy(arrays[position])
        for position in self._in_pieces:
            arrays[position] = arrays[position].reshape(-1)
        return arrays

    def _packed(self, bucket: _Bucket, arrays: list[Array], purpose: str) -> Array:
        cut, place = self._in_pieces, bucket.place
        parts = [arrays[i][a:b] if i in cut else arrays[i] for i, a, b in bucket.pieces]
        packed = self._messages.scratch(purpose, place, sum(bucket.counts), bucket.result.dtype)
        place.xp.concatenate(parts, axis=None, out=packed, casting="unsafe")
        return packed


def _split(vector: Array, lengths: list[int]) -> list[Array]:
    return [vector[at : at + n] for at, n in zip(offsets(lengths), lengths, strict=True)]
