"""The operations of a kernel as CUDA C++, which every form of it shares."""

from collections.abc import Callable, Iterable

from optimcore.fusion import Kernel

TYPES = {"bool": "bool", "int32": "int", "int64": "long long", "float32": "float"}
TYPES |= {"float64": "double", "float16": "unsigned short", "bfloat16": "unsigned short"}
TYPES |= {"uint8": "unsigned char"}

_INFIX = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "less": "<"}
_INFIX |= {"less_equal": "<=", "equal": "==", "logical_and": "&&", "logical_or": "||"}
_INFIX |= {"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
_TEMPLATES = {name: f"{{0}} {symbol} {{1}}" for name, symbol in _INFIX.items()} | {
    "negative": "-{0}",
    "logical_not": "!{0}",
    "where": "{0} ? {1} : {2}",
    "maximum": "larger({0}, {1})",
    "minimum": "smaller({0}, {1})",
    "bitwise_invert": "~{0}",
}
# C leaves signed overflow undefined, and shifts by counts out of range. NumPy wraps and shifts out.
_ON_INTEGERS = {
    "add": "({u}){0} + ({u}){1}",
    "subtract": "({u}){0} - ({u}){1}",
    "multiply": "({u}){0} * ({u}){1}",
    "negative": "0 - ({u}){0}",
    "abs": "{0} < 0 ? 0 - ({u}){0} : ({u}){0}",
    "bitwise_left_shift": "({u}){1} < {bits} ? ({u}){0} << {1} : 0",
    "bitwise_right_shift": "{0} >> (({u}){1} < {bits} ? {1} : {bits} - 1)",
}

_PRELUDE = """
typedef long long Word;

// Registers that the host computes come with each step's upload; the others stay on the device.
__device__ inline double scalar(Word index, const Word* step, const double* own) {
  return index < 0 ? own[~index] : ((const double*)step)[index];
}

// fmax and fmin would drop a NaN.
template <class T> __device__ inline T larger(T a, T b) { return a > b || a != a ? a : b; }
template <class T> __device__ inline T smaller(T a, T b) { return a < b || a != a ? a : b; }

__device__ inline float from_bfloat16(unsigned short x) {
  return __uint_as_float((unsigned)x << 16);
}
__device__ inline unsigned short to_bfloat16(float x) {
  unsigned bits = __float_as_uint(x);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
"""

_FLOAT16 = """
#include <cuda_fp16.h>
__device__ inline float from_float16(unsigned short x) { return __half2float(__ushort_as_half(x)); }
__device__ inline unsigned short to_float16(float x) {
  return __half_as_ushort(__float2half_rn(x));
}
"""

OPTIONS = ("--fmad=false",)
"""Fused multiply-adds would let the forms of one kernel round differently, and gain nothing."""


def prelude(kernels: Iterable[Kernel]) -> str:
    """Return the definitions that the statements of `kernels` use."""
    dtypes = {operation.dtype for kernel in kernels for operation in kernel.operations}
    return _PRELUDE + (_FLOAT16 if "float16" in dtypes else "")


def convert(value: str, source: str, dtype: str) -> str:
    """Convert between dtypes as `astype` does. The 16-bit ones are held as their bits."""
    if source == dtype:
        return value
    if source.endswith("float16"):
        return convert(f"from_{source}({value})", "float32", dtype)
    if dtype.endswith("float16"):
        return f"to_{dtype}({convert(value, source, 'float32')})"
    return f"({TYPES[dtype]}){value}"


def scalar_statements(kernel: Kernel, indices: str) -> list[str]:
    """Define `x<position>` for each scalar operand, whose registers are listed at `indices`."""
    return [
        f"const {TYPES[dtype]} x{position} = "
        + convert(f"scalar({indices}[{args[0]}], step, own)", "float64", dtype)
        + ";"
        for position, (name, dtype, args) in enumerate(kernel.operations)
        if name == "scalar"
    ]


def expression(
    kernel: Kernel,
    position: int,
    variable: Callable[[int], str],
    element: Callable[[int], str],
    index: str,
) -> str:
    """Compute one operation. `variable(position)` is where an earlier one has its value."""
    name, dtype, args = kernel.operations[position]
    operands = list(map(variable, kernel.operations[position].inputs))
    if name == "load":
        return element(args[0])
    if name == "index":
        return f"({TYPES[dtype]})({index})"
    if name == "astype":
        return convert(operands[0], kernel.operations[args[0]].dtype, dtype)
    if name == "bitcast":
        return f"{'__float_as_int' if dtype == 'int32' else '__int_as_float'}({operands[0]})"
    if name == "literal":
        return f"{args[0]}LL"
    if name in _ON_INTEGERS and dtype.startswith("int"):
        return _ON_INTEGERS[name].format(*operands, u=f"unsigned {TYPES[dtype]}", bits=dtype[3:])
    if name in _TEMPLATES:
        return _TEMPLATES[name].format(*operands)
    function = ("fabs" if name == "abs" else name) + ("f" if dtype == "float32" else "")
    return f"{function}({', '.join(operands)})"


def statements(kernel: Kernel, element: Callable[[int], str], index: str = "i") -> list[str]:
    """Compute and store one element. `element(stream)` is where that stream has it."""
    return [
        f"const {TYPES[dtype]} x{x} = {expression(kernel, x, 'x{}'.format, element, index)};"
        for x, (name, dtype, _) in enumerate(kernel.operations)
        if name != "scalar"
    ] + [f"{element(stream)} = x{position};" for stream, position in kernel.stores]
