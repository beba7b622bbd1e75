"""Which arrays share memory, told from their addresses without comparing every two."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

_MOST_PERIODS = 4


class Layout(NamedTuple):
    """Where the elements of an array are, in bytes. It has at least one."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    def extent(self, period: int = 0) -> tuple[int, int]:
        """Return the first address and the one past the last, but for multiples of `period`."""
        low, high = self.address, self.address + self.itemsize
        for length, stride in zip(self.shape, self.strides, strict=True):
            if period and stride % period == 0:
                continue
            if stride < 0:
                low += stride * (length - 1)
            else:
                high += stride * (length - 1)
        return low, high


def overlapping(layouts: Mapping[int, Layout]) -> Iterator[tuple[int, int]]:
    """Yield the keys of each two layouts that have a byte in common."""
    pending = [list(layouts)] if len(layouts) > 1 else []
    while pending:
        group = pending.pop()
        if parts := next((x for x in _partitions(group, layouts) if len(x) > 1), None):
            pending += [part for part in reversed(parts) if len(part) > 1]
            continue
        views = {key: _unreadable_view(layouts[key]) for key in group}
        for first, second in itertools.combinations(sorted(group), 2):
            if np.shares_memory(views[first], views[second]):
                yield first, second


def _partitions(group: list[int], layouts: Mapping[int, Layout]) -> Iterator[list[list[int]]]:
    """Yield ways to cut `group` into parts that cannot touch each other."""
    extents = [(*layouts[key].extent(), key) for key in group]
    yield _runs(extents)
    # The extents of a matrix's columns all cross, but their offsets within a row do not.
    origin = min(extents)[0]
    strides = Counter(abs(stride) for key in group for stride in layouts[key].strides if stride)
    for period, _ in strides.most_common(_MOST_PERIODS):
        folded = []
        for key in group:
            low, high = layouts[key].extent(period)
            start = (low - origin) % period
            folded.append((start, start + high - low, key))
        if all(end <= period for _, end, _ in folded):
            yield _runs(folded)


def _runs(intervals: list[tuple[int, int, int]]) -> list[list[int]]:
    """Group the keys of intervals that cross, directly or through others."""
    runs: list[list[int]] = []
    reach = 0
    for low, high, key in sorted(intervals):
        if not runs or low >= reach:
            runs.append([])
        runs[-1].append(key)
        reach = max(reach, high)
    return runs


def _unreadable_view(layout: Layout) -> np.ndarray[Any, Any]:
    """Return a NumPy array at the same addresses, which may be those of a device."""
    address, shape, strides, itemsize = layout
    interface = {"data": (address, True), "shape": shape, "strides": strides}
    interface |= {"typestr": f"|V{itemsize}", "version": 3}  # type: ignore[dict-item]
    return np.asarray(SimpleNamespace(__array_interface__=interface))
