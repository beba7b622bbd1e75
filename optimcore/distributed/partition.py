"""Which elements each rank updates, and which travel together."""

import itertools
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from optimcore.arrays.bits import BLOCK_SIZE
from optimcore.fusion.plan.sharding import Part


class Window(NamedTuple):
    """What one message holds.

    Attributes:
        pieces: Its elements, in order.
        counts: How many of them each rank sums.
    """

    pieces: list[Part]
    counts: list[int]


def lines(kinds: dict[int, Hashable], sizes: list[int], large: int) -> list[list[int]]:
    """Group tensors by kind. A `large` one stays alone, so that it can be sent from where it is."""
    grouped = defaultdict(list)
    for position, kind in kinds.items():
        grouped[kind, position if sizes[position] >= large else None].append(position)
    return list(grouped.values())


def cut(line: list[int], sizes: list[int], ranks: int) -> dict[int, list[int]]:
    """Lay tensors end to end, and cut that line evenly. Return each tensor's `FlatState.cuts`."""
    ends, cuts = np.array(_even_cuts(sum(sizes[i] for i in line), ranks)), {}
    for position in line:
        cuts[position] = np.minimum(np.maximum(ends, 0), sizes[position]).tolist()
        ends -= sizes[position]
    return cuts


def between_blocks(cuts: list[int]) -> list[int]:
    """Move each of a tensor's cuts up to the end of the block that it is in."""
    return [min(x + -x % BLOCK_SIZE, cuts[-1]) for x in cuts]


def windows(parts: list[Part], ranks: int, share: int) -> list[Window]:
    """Deal whole tensors into messages, of which each rank sums up to `share` elements."""
    dealt = _deal(parts, share * ranks)
    return [Window(row, np.diff(_even_cuts(length(row), ranks)).tolist()) for row in dealt]


def sharded_windows(parts: list[list[Part]], share: int) -> list[Window]:
    """Deal each rank's own `parts` into messages, up to `share` elements at a time."""
    rows = itertools.zip_longest(*(_deal(own, share) for own in parts), fillvalue=[])
    return [Window([*itertools.chain(*row)], list(map(length, row))) for row in rows]


def length(pieces: list[Part]) -> int:
    """Return the number of elements."""
    return sum([stop - start for _, start, stop in pieces])


def offsets(counts: list[int]) -> list[int]:
    """Return where each of some consecutive runs starts."""
    return [0, *itertools.accumulate(counts)][:-1]


def _even_cuts(elements: int, ranks: int) -> list[int]:
    return [elements * rank // ranks for rank in range(ranks + 1)]


def _deal(parts: list[Part], size: int) -> list[list[Part]]:
    rows: list[list[Part]] = []
    room = 0
    for owner, start, stop in parts:
        while start < stop:
            if not room:
                rows.append([])
                room = size
            taken = min(room, stop - start)
            rows[-1].append(Part(owner, start, start + taken))
            start, room = start + taken, room - taken
    return rows
