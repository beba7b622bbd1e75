"""Copy part of an array of any layout to or from contiguous memory, which kernels need."""

from optimcore_numpy import tables
from optimcore_numpy.ir import Function, Module, Value, vector
from optimcore_numpy.jit import Target

BLOCK = 8
_TILE_ROWS = 2 * BLOCK
"""Two blocks at a time, so that whole cache lines are written."""


def write_mover(module: Module, target: Target, itemsize: int) -> Function:
    """`move(view, buffer, start, count, outward)`, for elements counted in C order."""
    strided, transpose = _write_strided(module, itemsize), _write_transpose(module, itemsize)
    f = module.function(f"move{itemsize}", 5)
    view, (buffer, start, count, outward) = tables.View(f.args[0]), f.args[1:]
    with f.when(view.ndim == 2):
        columns, column_stride = f.load(view.shape + 8), f.load(view.strides + 8)
        is_whole_rows = (start % columns == 0) & (count % columns == 0)
        with f.when(is_whole_rows & (f.load(view.strides) == itemsize)):
            strip, rows = view.address + start // columns * itemsize, count // columns
            with f.when(outward == 0):
                f.call(transpose, buffer, columns * itemsize, strip, column_stride, columns, rows)
                f.leave()
            f.call(transpose, strip, column_stride, buffer, columns * itemsize, rows, columns)
            f.leave()
    f.call(strided, *f.args)
    return f


def _write_strided(module: Module, itemsize: int) -> Function:
    """Any layout, one run along the last axis at a time."""
    f = module.function(f"strided{itemsize}", 5)
    view, (buffer, start, count, outward) = tables.View(f.args[0]), f.args[1:]
    last = (view.ndim - 1) * 8
    length, stride = f.load(view.shape + last), f.load(view.strides + last)
    done, element = f.variable(0), f"i{8 * itemsize}"
    with f.loop(lambda: done < count):
        address, rest = f.variable(view.address), f.variable(start + done)
        for back in f.range(0, last + 8, 8):
            extent = f.load(view.shape + last - back)
            address.set(address + rest % extent * f.load(view.strides + last - back))
            rest.set(rest // extent)
        run = length - (start + done) % length
        run = (run < count - done).choose(run, count - done)
        packed, is_outward = buffer + done * itemsize, outward != 0
        source, sink = is_outward.choose(packed, address), is_outward.choose(address, packed)
        source_step = is_outward.choose(itemsize, stride)
        sink_step = is_outward.choose(stride, itemsize)
        # Runs that are contiguous, or broadcast, go a vector at a time.
        lanes = 32 // itemsize
        whole = ((stride == itemsize) | (stride == 0)).choose(run - run % lanes, 0)
        with f.when(stride == 0):
            repeated = f.pack([f.load(source, element)] * lanes)
            for i in f.range(0, whole * itemsize, 32):
                f.store(sink + i, repeated)
        with f.when(stride != 0):
            for i in f.range(0, whole * itemsize, 32):
                f.store(sink + i, f.load(source + i, vector(element, lanes)))
        for i in f.range(whole, run):
            f.store(sink + i * sink_step, f.load(source + i * source_step, element))
        done.set(done + run)
    return f


def _write_transpose(module: Module, itemsize: int) -> Function:
    """`sink[column][row] = source[row][column]`, in blocks that are turned in registers."""
    f = module.function(f"transpose{itemsize}", 6)
    sink, sink_stride, source, source_stride, rows, columns = f.args
    element = {4: "float", 8: "double"}.get(itemsize, f"i{8 * itemsize}")
    block_rows, block_columns = rows - rows % _TILE_ROWS, columns - columns % BLOCK

    def read(row: Value, column: Value, lanes: int) -> Value:
        return f.load(source + row * source_stride + column * itemsize, vector(element, lanes))

    def write(row: Value, column: Value, value: Value) -> None:
        f.store(sink + column * sink_stride + row * itemsize, value)

    for row in f.range(0, block_rows, _TILE_ROWS):
        for column in f.range(0, block_columns, BLOCK):
            # The processor cannot guess at rows that are pages apart.
            with f.when(column * itemsize % 64 == 0):
                for i in range(_TILE_ROWS, 2 * _TILE_ROWS):
                    f.prefetch(source + (row + i) * source_stride + column * itemsize)
            firsts = range(0, _TILE_ROWS, BLOCK)
            blocks = [
                _transposed([read(row + first + i, column, BLOCK) for i in range(BLOCK)])
                for first in firsts
            ]
            for i in range(BLOCK):
                for first, lines in zip(firsts, blocks, strict=True):
                    write(row + first, column + i, lines[i])
    for row in f.range(0, rows):
        for column in f.range((row < block_rows).choose(block_columns, 0), columns):
            write(row, column, read(row, column, 1))
    return f


# Interleave single lanes, then pairs, then halves: each is one instruction on x86 and on Arm.
_SINGLES = (0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15)
_PAIRS = (0, 1, 8, 9, 4, 5, 12, 13), (2, 3, 10, 11, 6, 7, 14, 15)
_HALVES = (0, 1, 2, 3, 8, 9, 10, 11), (4, 5, 6, 7, 12, 13, 14, 15)


def _transposed(lines: list[Value]) -> list[Value]:
    lines = [lines[i].shuffle(lines[i + 1], mask) for i in (0, 2, 4, 6) for mask in _SINGLES]
    lines = [lines[i].shuffle(lines[i + 2], mask) for i in (0, 1, 4, 5) for mask in _PAIRS]
    return [lines[i].shuffle(lines[i + 4], mask) for mask in _HALVES for i in range(4)]
