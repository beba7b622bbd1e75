"""The form of a kernel that visits only the listed rows of its arrays."""

import functools
import math

from optimcore.fusion import Kernel, Row
from optimcore_cupy.expressions import TYPES
from optimcore_cupy.kernels import THREADS, Source, block, element_statements, over_table, row_tail

_MOST_BLOCKS = 512


def blocks_of(row: Row) -> int:
    """Return its number of blocks. That is fixed, so sums depend on the list's length alone."""
    return min(-(-math.prod(row.shape) // THREADS), _MOST_BLOCKS)


@functools.cache
def listed_source(kernel: Kernel) -> Source:
    """The threads stride over the listed elements.

    After its scalars, a row has its width, its blocks, its indices and their number.
    """
    tail = row_tail(kernel)
    places = ["i" if is_listed else "at" for is_listed in kernel.listed]
    element = [
        *(f"Pack<{TYPES[dtype]}> p{s};" for s, dtype in enumerate(kernel.streams)),
        *(f"p{s}.lane[k] = s{s}.at({places[s]});" for s in kernel.loaded),
        *element_statements(kernel, "at"),
        *(f"s{s}.data[s{s}.offset(at)] = p{s}.lane[k];" for s in kernel.stored),
    ]
    return over_table(
        kernel,
        f"""const Word width = row[{tail}], stride = row[{tail + 1}] * THREADS;
  const Stream<Word> indices(step, row[{tail + 2}]);
  const Word end = (Word)scalar(row[{tail + 3}], step, own) * width;
  const int k = 0;
  for (Word i = (blockIdx.x - row[0]) * THREADS + threadIdx.x; i < end; i += stride) {{
    const Word entry = i / width, at = i + (indices.data[entry] - entry) * width;
    {block(element, 2)}
  }}""",
    )
