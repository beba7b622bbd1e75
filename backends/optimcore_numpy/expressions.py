"""The operations of a kernel, on one value or on a vector of them."""

import math
import operator
from collections.abc import Callable, Container, Iterable

import numpy as np

from optimcore.fusion import Kernel, Operation
from optimcore_numpy.ir import Function, Value, vector
from optimcore_numpy.jit import Target

TYPES = {"bool": "i1", "int32": "i32", "int64": "i64", "float32": "float", "float64": "double"}
TYPES |= {"float16": "i16", "bfloat16": "i16", "uint8": "i8"}  # They are only moved and converted.
SIZES = {"bool": 1, "uint8": 1, "float16": 2, "bfloat16": 2}
SIZES |= {"int32": 4, "float32": 4, "int64": 8, "float64": 8}


def _intrinsic(name: str, x: Value) -> Value:
    suffix = (f"v{x.lanes}" if x.lanes > 1 else "") + ("f32" if x.element == "float" else "f64")
    return x.function.call(f"llvm.{name}.{suffix}", x, returns=x.type)


def _from_libm(name: str) -> Callable[..., Value]:
    def lane_by_lane(*args: Value) -> Value:
        x = args[0]
        symbol = f"{name}f" if x.element == "float" else name
        lanes = ([arg.lane(index) for arg in args] for index in range(x.lanes))
        return x.function.pack([x.function.call(symbol, *a, returns=x.element) for a in lanes])

    return lane_by_lane


def _negative(x: Value) -> Value:
    return x.function.emit(x.type, f"fneg {x}") if x.is_float else x.like(0) - x


def _is_within_width(count: Value) -> Value:
    """Whether LLVM defines a shift by `count`. In NumPy, any other shifts all the bits out."""
    return (count >= 0) & (count < int(count.element[1:]))


def _right_shift(x: Value, count: Value) -> Value:
    limited = _is_within_width(count).choose(count, int(count.element[1:]) - 1)
    return x.function.emit(x.type, f"ashr {x}, {limited.name}")


_ROOT_HALF_BITS = int(np.float32(math.sqrt(0.5)).view(np.int32))
_LOG_2_HEAD = round(math.log(2) * 2**15) / 2**15  # Its product with any exponent is exact.


def _log(x: Value) -> Value:
    """In float32, all lanes at once and within one unit in the last place."""
    if x.element != "float":
        return _from_libm("log")(x)
    # x = 2**exponent * (1 + f), with 1 + f between the roots of 1/2 and of 2.
    bits = x.to("bitcast", "i32")
    is_subnormal = bits < 1 << 23  # Then the bits, as an integer, are x * 2**149.
    offset = is_subnormal.choose(bits.to("sitofp", "float").to("bitcast", "i32"), bits)
    offset -= _ROOT_HALF_BITS
    whole = _right_shift(offset, offset.like(23))
    exponent = is_subnormal.choose(whole - 149, whole).to("sitofp", "float")
    f = ((offset & (1 << 23) - 1) + _ROOT_HALF_BITS).to("bitcast", "float") - 1.0
    # log(1 + f) = 2 atanh(s) = f - s * (f - series), and s * f = (1 - s) * f**2 / 2.
    s, half_square = f / (f + 2.0), f * f * 0.5
    square, series = s * s, None
    for power in (9, 7, 5, 3):
        term = x.like(np.float32(2 / power))
        series = square * (term if series is None else series + term)
    small = s * (half_square + series) + exponent * np.float32(math.log(2) - _LOG_2_HEAD)
    result = exponent * _LOG_2_HEAD + (f - (half_square - small))
    special = (bits << 1 == 0).choose(x.like(-math.inf), (bits < 0).choose(math.nan, x))
    return ((bits > 0) & (x < math.inf)).choose(result, special)


OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_not": operator.invert,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_invert": lambda x: x ^ -1,
    "bitwise_left_shift": lambda x, count: _is_within_width(count).choose(x << count, 0),
    "bitwise_right_shift": _right_shift,
    "negative": _negative,
    "where": Value.choose,
    "abs": lambda x: _intrinsic("fabs", x) if x.is_float else (x < 0).choose(_negative(x), x),
    "sqrt": lambda x: _intrinsic("sqrt", x),
    "floor": lambda x: _intrinsic("floor", x),
    # The processor's own instructions drop a NaN.
    "maximum": lambda x, y: (x != x).choose(x, (x > y).choose(x, y)),
    "minimum": lambda x, y: (x != x).choose(x, (x < y).choose(x, y)),
    "log": _log,
    **{n: _from_libm(n) for n in ("exp", "expm1", "log1p", "sin", "cos", "tanh", "pow")},
}


EXTREMES = {"maximum": operator.gt, "minimum": operator.lt}
_SHIFTS = {"bitwise_left_shift": "shl", "bitwise_right_shift": "ashr"}


def _is_plain_count(count: Operation) -> bool:
    return count.name == "literal" and 0 <= count.args[0] < 8 * SIZES[count.dtype]


def _has_no_low_bits(kernel: Kernel, position: int) -> bool:
    """Whether a float32 was masked to what bfloat16 holds, and so needs no rounding."""
    operation = kernel.operations[position]
    for name in ("bitcast", "bitwise_and"):
        if operation.name != name:
            return False
        operation = kernel.operations[operation.args[-1]]
    return operation.name == "literal" and not operation.args[0] & 0xFFFF


def evaluate(
    f: Function,
    target: Target,
    kernel: Kernel,
    positions: Iterable[int],
    values: dict[int, Value],
    lanes: int = 1,
    divide: Callable[[Value, Value, int], Value] = lambda x, y, divisor: x / y,
    index: Callable[[str], Value] | None = None,
    numbers: Container[int] = (),
) -> None:
    """Write some of a kernel's operations, and add them to `values`, which has their operands.

    `numbers` are the positions of values that are known not to be NaN.
    """
    for position in positions:
        name, dtype, args = kernel.operations[position]
        if position in values:
            continue
        if name == "index":
            assert index is not None
            value = index(TYPES[dtype])
        elif name == "divide":
            value = divide(values[args[0]], values[args[1]], args[1])
        elif name == "astype" and dtype == "bfloat16" and _has_no_low_bits(kernel, args[0]):
            value = (values[args[0]].to("bitcast", "i32") >> 16).to("trunc", "i16")
        elif name == "astype":
            value = convert(values[args[0]], kernel.operations[args[0]].dtype, dtype, target)
        elif name == "bitcast":
            value = values[args[0]].to("bitcast", TYPES[dtype])
        elif name == "literal":
            value = f.constant(args[0], vector(TYPES[dtype], lanes))
        elif name in _SHIFTS and _is_plain_count(kernel.operations[args[1]]):
            # Only a count that LLVM sees from the start becomes part of the instruction.
            x, count = values[args[0]], kernel.operations[args[1]].args[0]
            value = f.emit(x.type, f"{_SHIFTS[name]} {x}, {x.like(count).name}")
        elif name in EXTREMES and values[args[0]].is_float and args[0] in numbers:
            x, y = values[args[0]], values[args[1]]
            value = EXTREMES[name](x, y).choose(x, y)
        else:
            value = OPERATIONS[name](*(values[arg] for arg in args))
        values[position] = value


def load_element(address: Value, dtype: str, lanes: int) -> Value:
    """Read `lanes` elements of an array."""
    if dtype == "bool":
        return address.function.load(address, vector("i8", lanes)) != 0
    return address.function.load(address, vector(TYPES[dtype], lanes))


def store_element(address: Value, value: Value) -> None:
    """Write elements of an array."""
    address.function.store(address, value.to("zext", "i8") if value.element == "i1" else value)


def convert(x: Value, source: str, dtype: str, target: Target) -> Value:
    """Convert between dtypes as NumPy's `astype` does."""
    if source == dtype:
        return x
    if SIZES[source] == 2:
        wide = _from_bfloat16(x) if source == "bfloat16" else _from_float16(x, target)
        return convert(wide, "float32", dtype, target)
    if SIZES[dtype] == 2:
        wide = convert(x, source, "float32", target)
        return _to_bfloat16(wide) if dtype == "bfloat16" else _to_float16(wide, target)
    if dtype == "bool":
        return x != 0
    widens, to_float = SIZES[dtype] > SIZES[source], dtype.startswith("float")
    if source in ("bool", "uint8"):
        return x.to("uitofp" if to_float else "zext", TYPES[dtype])
    if not x.is_float:
        return x.to("sitofp" if to_float else "sext" if widens else "trunc", TYPES[dtype])
    if to_float:
        return x.to("fpext" if widens else "fptrunc", TYPES[dtype])
    whole = x.to("fptosi", TYPES[dtype])
    return x.function.emit(whole.type, f"freeze {whole}")  # Out of range, it is poison to LLVM.


def _from_bfloat16(x: Value) -> Value:
    return (x.to("zext", "i32") << 16).to("bitcast", "float")


def _to_bfloat16(x: Value) -> Value:
    bits = x.to("bitcast", "i32")
    to_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return (x != x).choose(0x7FC0, to_even).to("trunc", "i16")


# Without these instructions, LLVM would call helpers that the process may not have.
def _converts_float16(target: Target) -> bool:
    return target.is_arm or target.has("f16c")


_EXPONENT_GAP = (127 - 15) << 23


def _from_float16(x: Value, target: Target) -> Value:
    if _converts_float16(target):
        return x.to("bitcast", "half").to("fpext", "float")
    bits = x.to("zext", "i32")
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + _EXPONENT_GAP
    subnormal = (magnitude.to("sitofp", "float") * 2.0**-24).to("bitcast", "i32")
    finite = (magnitude < 0x400).choose(subnormal, normal)
    unsigned = (magnitude < 0x7C00).choose(finite, normal + _EXPONENT_GAP)
    return (unsigned | ((bits & 0x8000) << 16)).to("bitcast", "float")


def _to_float16(x: Value, target: Target) -> Value:
    if _converts_float16(target):
        return x.to("fptrunc", "half").to("bitcast", "i16")
    bits = x.to("bitcast", "i32")
    magnitude, size = bits & 0x7FFFFFFF, _intrinsic("fabs", x)
    normal = (magnitude - _EXPONENT_GAP + 0xFFF + ((magnitude >> 13) & 1)) >> 13
    # The last place of 0.5 is float16's smallest step, so this sum does the rounding.
    subnormal = (size + 0.5).to("bitcast", "i32") & 0xFFFF
    finite = (size < 2.0**-14).choose(subnormal, normal)
    unsigned = (size < 2.0**16).choose(finite, (x != x).choose(bits.like(0x7E00), 0x7C00))
    return (unsigned | ((bits >> 16) & 0x8000)).to("trunc", "i16")
