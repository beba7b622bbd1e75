"""The form of a kernel that broadcasts, or reduces along an axis: each warp takes a tile."""

import functools
from typing import NamedTuple

from optimcore.arrays import BLOCK_SIZE
from optimcore.fusion import BLOCK, INNER, OUTER, Kernel, Row
from optimcore_cupy.expressions import TYPES
from optimcore_cupy.kernels import (
    LANES,
    THREADS,
    Source,
    block,
    element_statements,
    over_table,
    row_tail,
)

_LINES, _COLUMNS, _WARPS = 32, 32 * LANES, THREADS // 32


class Tiling(NamedTuple):
    """The number of tiles along each side of a row."""

    down: int
    across: int

    @classmethod
    def of(cls, row: Row) -> "Tiling":
        """Return that of `row`."""
        return cls(-(-row.outer // _LINES), -(-row.inner // _COLUMNS))

    @property
    def blocks(self) -> int:
        """The number of blocks that covers them."""
        return -(-self.down * self.across // _WARPS)


@functools.cache
def tile_source(kernel: Kernel) -> Source:
    """A thread goes down a few columns, so it reduces them alone, and its warp reduces each line.

    After its scalars, a row has its inner length, and where each axis reduction's partial results
    start: a vector for each column of tiles, or for each line of them.
    """
    tail = row_tail(kernel)
    places = {OUTER: "line", INNER: "column", "": "line * inner + column"}
    places[BLOCK] = f"({places['']}) / {BLOCK_SIZE}"
    each_lane = ["EACH_LANE {", "  const Word column = left + 32 * k;"]
    each_lane += ["  if (column >= inner) continue;"]

    def for_lanes(lines: list[str]) -> list[str]:
        return [*each_lane, *(f"  {line}" for line in lines), "}"] if lines else []

    before, line_start, element, line_end, after = [], [], [], [], []
    for j, (name, x, stream) in enumerate(kernel.axis_reductions):
        op, partials = name.upper(), f"partials[row[{tail + 1 + j}]"
        if kernel.spans[stream] == OUTER:
            line_start.append(f"double a{j} = neutral({op});")
            element.append(f"a{j} = combine({op}, a{j}, x{x});")
            line_end.append(f"a{j} = reduce_warp({op}, a{j});")
            line_end.append(f"if (lane == 0) {partials} + tile % across * outer + line] = a{j};")
        else:
            before += [f"double a{j}[LANES];", *for_lanes([f"a{j}[k] = neutral({op});"])]
            element.append(f"a{j}[k] = combine({op}, a{j}[k], x{x});")
            after.append(
                f"if (top < outer) {partials} + tile / across * inner + column] = a{j}[k];"
            )
    moved = sorted({*kernel.loaded, *kernel.stored})
    line = [
        *(f"Pack<{TYPES[kernel.streams[s]]}> p{s};" for s in moved),
        *line_start,
        *for_lanes([f"p{s}.lane[k] = s{s}.at({places[kernel.spans[s]]});" for s in kernel.loaded]),
        *for_lanes(
            [
                *element_statements(kernel, places[""]),
                *element,
                *(f"s{s}.data[s{s}.offset({places['']})] = p{s}.lane[k];" for s in kernel.stored),
            ]
        ),
        *line_end,
    ]
    return over_table(
        kernel,
        f"""const Word inner = row[{tail}], outer = row[1] / inner, lane = threadIdx.x % 32;
  const Word across = (inner + {_COLUMNS - 1}) / {_COLUMNS};
  const Word tile = (blockIdx.x - row[0]) * {_WARPS} + threadIdx.x / 32;
  const Word top = tile / across * {_LINES}, left = tile % across * {_COLUMNS} + lane;
  {block(before, 1)}
  for (Word line = top; line < smaller<Word>(top + {_LINES}, outer); line++) {{
    {block(line, 2)}
  }}
  {block(for_lanes(after), 1)}""",
    )
