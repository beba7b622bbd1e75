"""The forms of a kernel: over a table of tensors, over one tensor of any strides, over scalars."""

import functools
import textwrap
from collections.abc import Callable, Iterable
from importlib.resources import files
from typing import Any, NamedTuple

import cupy

from optimcore.fusion import Kernel
from optimcore_cupy.expressions import (
    OPTIONS,
    TYPES,
    convert,
    prelude,
    scalar_statements,
    statements,
)

THREADS, LANES = 256, 4
BLOCK_ELEMENTS = THREADS * LANES * 8
REDUCTIONS = ("sum", "max", "min")


class Source(NamedTuple):
    """A raw kernel: its parameters and body, and the kernels whose statements are in it."""

    text: str
    kernels: tuple[Kernel, ...] = ()


def block(lines: Iterable[str], depth: int) -> str:
    """Return lines to be put at this depth of a template."""
    return textwrap.indent("\n".join(lines), "  " * depth).strip()


def reduction_statements(kernel: Kernel, variable: Callable[[int], str]) -> list[str]:
    """Take one element into the reductions of the whole row."""
    anys = kernel.anys  # Most cards are slow in double precision.
    return [
        f"r{j} |= {variable(anys[j])};"
        if j in anys
        else f"r{j} = combine({op.upper()}, r{j}, {variable(x)});"
        for j, (op, x) in enumerate(kernel.reductions)
    ]


def element_statements(kernel: Kernel, index: str) -> list[str]:
    """Compute lane `k` of the packs, and take it into the reductions."""
    computing = statements(kernel, lambda stream: f"p{stream}.lane[k]", index)
    return computing + reduction_statements(kernel, "x{}".format)


def row_tail(kernel: Kernel) -> int:
    """Return where a row's scalars end, and the words of a form's own begin."""
    return 3 + len(kernel.streams) + sum(x.name == "scalar" for x in kernel.operations)


def over_table(kernel: Kernel, body: str) -> Source:
    """Return a kernel in which each block finds its row, and then runs `body`.

    A row is its first block, its size, its condition, its buffers and its scalars.
    """
    reductions = [name.upper() for name, _ in kernel.reductions]
    opening = [
        f"const Stream<{TYPES[dtype]}> s{s}(step, row[{3 + s}]);"
        for s, dtype in enumerate(kernel.streams)
    ]
    opening += scalar_statements(kernel, f"(row + {3 + len(kernel.streams)})")
    opening += [
        f"bool r{j} = false;" if j in kernel.anys else f"double r{j} = neutral({op});"
        for j, op in enumerate(reductions)
    ]
    closing = [
        f"reduce_block({op}, r{j}, partials + (Word)blockIdx.x * {len(reductions)} + {j});"
        for j, op in enumerate(reductions)
    ]
    text = f"""(
    const Word* rows, const Word* row_of_block, const Word* step, const double* own,
    double* partials) {{
  const Word* row = rows + row_of_block[blockIdx.x];
  if (scalar(row[2], step, own) == 0) return;
  {block(opening, 1)}
  {body}
  {block(closing, 1)}
}}"""
    return Source(text, (kernel,))


def over_packs(kernel: Kernel, computing: list[str], together: int = 1) -> Source:
    """Each block takes a stretch of one row, and runs `computing` on packs of `count` elements.

    A thread has the same elements whatever the layout, so the layout changes no sum. Each
    `together` threads take the same path, so at the row's end `count` may be 0 or less.
    """
    packed = [s for s in range(len(kernel.streams)) if not (kernel.spans and kernel.spans[s])]

    def stretch(read: str, write: str) -> str:
        packs = [
            f"Pack<{TYPES[kernel.streams[s]]}> p{s}"
            + (f" = s{s}.{read};" if s in kernel.loaded else ";")
            for s in packed
        ]
        stores = [f"s{s}.{write.format(f'p{s}')};" for s in kernel.stored if s in packed]
        return block([*packs, *computing, *stores], 2)

    body = f"""const Word begin = (blockIdx.x - row[0]) * {BLOCK_ELEMENTS};
  const Word end = smaller<Word>(begin + {BLOCK_ELEMENTS}, row[1]);
  const bool is_wide = {" && ".join(f"s{s}.is_wide()" for s in packed) or "true"};
  const int before = threadIdx.x % {together} * LANES;
  Word i = begin + threadIdx.x * LANES;
  if (is_wide) for (; i - before + {together} * LANES <= end; i += THREADS * LANES) {{
    const int count = LANES;
    {stretch("wide(i)", "wide(i) = {}")}
  }}
  for (; i - before < end; i += THREADS * LANES) {{
    const int count = smaller<Word>(LANES, end - i);
    {stretch("read(i, count)", "write(i, count, {})")}
  }}"""
    return over_table(kernel, body)


@functools.cache
def table_source(kernel: Kernel) -> Source:
    """Return the form of a kernel whose elements need nothing of one another."""
    element = (f"  {line}" for line in element_statements(kernel, "i + k"))
    return over_packs(kernel, ["EACH_LANE if (k < count) {", *element, "}"])


FOLD = Source("""(const Word* folds, const double* partials, const Word* step, double* own) {
  // A block has a kind, a result, and the first, end and stride of its partial results.
  const Word* fold = folds + 7 * (Word)blockIdx.x;
  double total = neutral(fold[0]);
  if (fold[6]) {
    // They are vectors, and the result is a buffer: each thread finishes one element of a range.
    const Word element = fold[5] + threadIdx.x;
    if (element >= fold[6]) return;
    for (Word i = fold[2] + element; i < fold[3]; i += fold[4])
      total = combine(fold[0], total, partials[i]);
    Stream<double>(step, fold[1]).data[element] = total;
    return;
  }
  for (Word i = fold[2] + threadIdx.x * fold[4]; i < fold[3]; i += THREADS * fold[4])
    total = combine(fold[0], total, partials[i]);
  reduce_block(fold[0], total, own + ~fold[1]);
}""")


@functools.cache
def scalar_source(kernels: tuple[Kernel, ...]) -> Source:
    """One block runs a whole scalar pass: each batch is its kernel, line width, lines, and a -1."""
    cases = []
    for number, kernel in enumerate(kernels):
        last = len(kernel.operations) - 1
        result = convert(f"x{last}", kernel.operations[last].dtype, "float64")
        body = [*scalar_statements(kernel, "(line + 1)"), *statements(kernel, str)]
        cases.append(f"case {number}: {{ {' '.join(body)} own[~line[0]] = {result}; break; }}")
    text = f"""(const Word* batch, const Word* step, double* own) {{
  for (; batch[0] >= 0; batch += 3 + batch[1] * batch[2]) {{
    for (Word i = threadIdx.x; i < batch[2]; i += THREADS) {{
      const Word* line = batch + 3 + i * batch[1];
      switch (batch[0]) {{
        {block(cases, 4)}
      }}
    }}
    __syncthreads();
  }}
}}"""
    return Source(text, kernels)


def module_text(sources: list[Source]) -> str:
    """Return a whole program, whose kernels are `kernel0`, `kernel1` and so on."""
    headers = ["device.cuh"] + ["reduce.cuh"] * any("reduce_" in s.text for s in sources)
    return "\n".join(
        [
            prelude(kernel for source in sources for kernel in source.kernels),
            f"#define THREADS {THREADS}\n#define LANES {LANES}",
            *(files("optimcore_cupy").joinpath(header).read_text() for header in headers),
            *(
                f'extern "C" __global__ void __launch_bounds__(THREADS) kernel{number}{source.text}'
                for number, source in enumerate(sources)
            ),
        ]
    )


_compiled: dict[tuple[int, Source], Any] = {}


def raw_kernels(sources: Iterable[Source], device: int) -> dict[Source, Any]:
    """Return each source's `RawKernel`. Those that are new are compiled together."""
    wanted = dict.fromkeys(sources)
    if missing := [source for source in wanted if (device, source) not in _compiled]:
        module = cupy.RawModule(code=module_text(missing), options=OPTIONS)
        for number, source in enumerate(missing):
            _compiled[device, source] = module.get_function(f"kernel{number}")
    return {source: _compiled[device, source] for source in wanted}


def storage_dtype(dtype: str) -> str:
    """Return the dtype as which an `ElementwiseKernel` is given an array."""
    return "uint16" if dtype.endswith("float16") else dtype


def has_elementwise_form(kernel: Kernel) -> bool:
    """Whether a kernel only stores, and each element needs nothing of its place in the row."""
    return bool(kernel.stores) and not (kernel.spans or kernel.listed or kernel.reductions)


def elementwise_operation(kernel: Kernel) -> str:
    """Return the body of the `ElementwiseKernel`, which reads the same row as the table kernel."""
    body = scalar_statements(kernel, f"(row + {3 + len(kernel.streams)})")
    body += statements(kernel, lambda stream: f"s{stream}")
    return f"""const Word *row = (const Word*)row_at, *step = (const Word*)step_at;
const double* own = (const double*)own_at;
if (scalar(row[2], step, own) != 0) {{
  {block(body, 1)}
}}"""


@functools.cache
def elementwise_kernel(kernel: Kernel) -> Any:
    """Return the form for one tensor of any strides: inputs, three addresses, then outputs."""
    declared = [f"{storage_dtype(dtype)} s{s}" for s, dtype in enumerate(kernel.streams)]
    inputs = [text for stream, text in enumerate(declared) if stream not in kernel.stored]
    return cupy.ElementwiseKernel(
        ", ".join([*inputs, "int64 row_at", "int64 step_at", "int64 own_at"]),
        ", ".join(declared[stream] for stream in kernel.stored),
        elementwise_operation(kernel),
        "optimcore_strided",
        preamble=prelude([kernel]),
        options=OPTIONS,
    )
