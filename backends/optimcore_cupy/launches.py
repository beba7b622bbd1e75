"""The launches of a pass, with the tables that they read. The tables stay on the device."""

import math
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from optimcore.arrays import upload
from optimcore.fusion import OUTER, ArrayPass, Kernel, Row, ScalarPass
from optimcore_cupy import kernels, listing
from optimcore_cupy.binder import Binder
from optimcore_cupy.blocks import block_source
from optimcore_cupy.kernels import BLOCK_ELEMENTS, THREADS, Source
from optimcore_cupy.tiles import Tiling, tile_source

Locate = Callable[[int | None], int]
"""Gives the index by which `scalar` finds a register. `None` is one that always holds 1."""


def _upload(words: Any) -> Any:
    return upload(np.array(words, np.int64))


class ScalarLaunch:
    """A scalar pass, as one launch."""

    def __init__(self, work: ScalarPass, locate: Locate) -> None:
        forms = tuple(sorted({batch.kernel for batch in work.batches}))
        self.sources = [kernels.scalar_source(forms)]
        words = []
        for kernel, lines in work.batches:
            words += [forms.index(kernel), *lines.shape[::-1], *map(locate, lines.ravel().tolist())]
        self._batches = _upload([*words, -1])

    def run(self, code: dict[Source, Any], binder: Binder, step: Any, own: Any) -> None:
        """Enqueue it."""
        code[self.sources[0]]((1,), (THREADS,), (self._batches, step, own))


class _Table:
    """All rows of one kernel."""

    def __init__(self, kernel: Kernel, rows: list[Row], locate: Locate, partials: int) -> None:
        self.kernel, self.rows = kernel, rows
        if kernel.listed:
            self.source = listing.listed_source(kernel)
            self.blocks = list(map(listing.blocks_of, rows))
        elif kernel.spans and not kernel.in_blocks:
            self.source, self.blocks = tile_source(kernel), [Tiling.of(x).blocks for x in rows]
        else:
            self.source = (block_source if kernel.in_blocks else kernels.table_source)(kernel)
            self.blocks = [-(-math.prod(row.shape) // BLOCK_ELEMENTS) for row in rows]
        self.folds: list[tuple[int, ...]] = []
        self.starts: list[int] = []
        self._words: list[int] = []
        total, width = 0, len(kernel.reductions)
        self.partials = slice(partials, partials + sum(self.blocks) * width)
        for row, blocks in zip(rows, self.blocks, strict=True):
            self.starts.append(len(self._words))
            self._words += [total, math.prod(row.shape), locate(row.when), *row.buffers]
            self._words += map(locate, row.scalars)
            first, end = partials + total * width, partials + (total + blocks) * width
            for position, (name, _) in enumerate(kernel.reductions):
                kind, result = kernels.REDUCTIONS.index(name), locate(row.results[position])
                self.folds.append((kind, result, first + position, end, width, 0, 0))
            if kernel.spans:
                self._add_lines(row)
            if row.listing:
                indices, length = row.listing
                self._words += [math.prod(row.shape[1:]), blocks, indices, locate(length)]
            total += blocks
        stored = kernel.stored if kernels.has_elementwise_form(kernel) else ()
        self._stored = {row.buffers[s]: i for i, row in enumerate(rows) for s in stored}
        self._lay_out(set())

    def _add_lines(self, row: Row) -> None:
        """Finish a row's words, and make room for the partial results of its axis reductions."""
        self._words.append(row.inner)
        tiling = Tiling.of(row)
        for name, _, stream in self.kernel.axis_reductions:
            is_outer = self.kernel.spans[stream] == OUTER
            count, length = (tiling.across, row.outer) if is_outer else (tiling.down, row.inner)
            first, end = self.partials.stop, self.partials.stop + count * length
            self._words.append(first - self.partials.start)
            self.partials = slice(self.partials.start, end)
            fold = kernels.REDUCTIONS.index(name), row.buffers[stream], first, end, length
            self.folds += [(*fold, start, length) for start in range(0, length, THREADS)]

    def _lay_out(self, apart: set[int]) -> None:
        """Leave out the rows `apart`. They never reduce, so no partial result moves."""
        blocks = np.array([0 if i in apart else n for i, n in enumerate(self.blocks)], np.int64)
        words = np.array(self._words, np.int64)
        words[self.starts] = np.cumsum(blocks) - blocks
        self._table, self._row_of_block = _upload(words), _upload(np.repeat(self.starts, blocks))
        self._apart = apart

    def run(self, code: Any, binder: Binder, step: Any, own: Any, partials: Any) -> None:
        # A table would write a strided parameter element by element, dividing for each.
        apart = {self._stored[buffer] for buffer in binder.strided if buffer in self._stored}
        if apart != self._apart:
            self._lay_out(apart)
        if blocks := len(self._row_of_block):
            code((blocks,), (THREADS,), (self._table, self._row_of_block, step, own, partials))
        kernel = self.kernel
        for position in apart:
            buffers = zip(self.rows[position].buffers, kernel.streams, strict=True)
            views = [binder.view(buffer, kernels.storage_dtype(dtype)) for buffer, dtype in buffers]
            kernels.elementwise_kernel(kernel)(
                *(view for stream, view in enumerate(views) if stream not in kernel.stored),
                self._table.data.ptr + 8 * self.starts[position],
                step.data.ptr,
                own.data.ptr,
                *(views[stream] for stream in kernel.stored),
            )


class ArrayLaunches:
    """An array pass: one launch for each kernel, and one that finishes all its reductions."""

    def __init__(self, work: ArrayPass, locate: Locate) -> None:
        self.tables: list[_Table] = []
        partials = 0
        for kernel, rows in work.rows.items():
            self.tables.append(_Table(kernel, rows, locate, partials))
            partials = self.tables[-1].partials.stop
        self._partials = cupy.empty(partials + 1, np.float64)
        self._own_partials = [self._partials[table.partials.start :] for table in self.tables]
        folds = [fold for table in self.tables for fold in table.folds]
        self._folds = _upload(folds) if folds else None
        self.sources = [table.source for table in self.tables] + [kernels.FOLD] * bool(folds)

    def run(self, code: dict[Source, Any], binder: Binder, step: Any, own: Any) -> None:
        """Enqueue them."""
        for table, partials in zip(self.tables, self._own_partials, strict=True):
            table.run(code[table.source], binder, step, own, partials)
        if self._folds is not None:
            arguments = self._folds, self._partials, step, own
            code[kernels.FOLD]((len(self._folds),), (THREADS,), arguments)
