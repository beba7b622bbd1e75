"""The form of a kernel that goes block by block: a warp takes a block, and each thread a pack."""

import functools

from optimcore.arrays import BLOCK_SIZE
from optimcore.fusion import BLOCK, INNER, OUTER, Kernel
from optimcore_cupy.expressions import TYPES, expression
from optimcore_cupy.kernels import LANES, Source, over_packs, reduction_statements, row_tail

assert BLOCK_SIZE == 32 * LANES


@functools.cache
def block_source(kernel: Kernel) -> Source:
    """Each value is an array with the pack's lanes, so that `block_max` can come between two.

    The compiler keeps these in registers, and merges the lanes of what a block shares. Lanes past
    the row's end compute too, since every thread must join a shuffle, but count for nothing.
    After its scalars, a row has its inner length.
    """
    inner = f"row[{row_tail(kernel)}]"
    lines = {OUTER: f"(i + k) / {inner}", INNER: f"(i + k) % {inner}"}

    def name(position: int) -> str:
        is_scalar = kernel.operations[position].name == "scalar"
        return f"x{position}" if is_scalar else f"x{position}[k]"

    def element(stream: int) -> str:
        if (span := kernel.spans[stream]) in lines:
            return f"s{stream}.at(k < count ? {lines[span]} : 0)"
        return f"b{stream}" if span == BLOCK else f"p{stream}.lane[k]"

    body = [f"const Word block = (unsigned long long)i / {BLOCK_SIZE};"]
    body += [
        f"const {TYPES[kernel.streams[s]]} b{s} = s{s}.data[block];"
        for s in kernel.loaded
        if kernel.spans[s] == BLOCK
    ]
    for x, (operation, dtype, args) in enumerate(kernel.operations):
        if operation == "block_max":
            body += [
                f"int m{x} = -0x7fffffff - 1;",
                f"EACH_LANE if (k < count) m{x} = larger(m{x}, {name(args[0])});",
                f"m{x} = reduce_max_for_all(m{x});",
            ]
            value = f"m{x}"
        elif operation == "scalar":
            continue
        else:
            value = expression(kernel, x, name, element, "i + k")
        body.append(f"{TYPES[dtype]} x{x}[LANES]; EACH_LANE x{x}[k] = {value};")
    body += [f"EACH_LANE if (k < count) {line}" for line in reduction_statements(kernel, name)]
    shared = {s: name(x) for s, x in kernel.stores if kernel.spans[s] == BLOCK}
    body += [f"EACH_LANE {element(s)} = {name(x)};" for s, x in kernel.stores if s not in shared]
    if shared:
        body += [
            "__syncwarp();  // A shuffle does not order the loads above before these stores.",
            "if (threadIdx.x % 32 == 0) {",
            "  const int k = 0;",
            *(f"  s{s}.data[block] = {value};" for s, value in shared.items()),
            "}",
        ]
    return over_packs(kernel, body, together=32)
