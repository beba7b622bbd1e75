"""Write LLVM IR with Python's operators, `with` blocks and `for` loops.

Nothing here runs: each operator appends an instruction. Addresses, arguments and results are all
64-bit integers.
"""

import contextlib
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np


def vector(element: str, lanes: int) -> str:
    """Return the type of `lanes` elements."""
    return element if lanes == 1 else f"<{lanes} x {element}>"


def _operator(on_integers: str, on_floats: str = "") -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        instruction = on_floats if self.is_float else on_integers
        kind = vector("i1", self.lanes) if "cmp" in instruction else self.type
        return self.function.emit(kind, f"{instruction} {self}, {self.like(other).name}")

    return apply


class Value:
    """A number or a vector in generated code."""

    def __init__(self, function: "Function", type: str, name: str) -> None:
        self.function, self.type, self._name = function, type, name
        lanes, _, self.element = type.strip("<>").rpartition(" x ")
        self.lanes = int(lanes or 1)
        self.is_float = self.element in ("half", "float", "double")

    @property
    def name(self) -> str:
        """How instructions refer to it."""
        return self._name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("generated code branches with Function.when")

    def like(self, other: Any) -> "Value":
        """Return `other`, with a Python number made a constant of this type."""
        return other if isinstance(other, Value) else self.function.constant(other, self.type)

    def to(self, conversion: str, element: str) -> "Value":
        """Convert each lane by an instruction such as `zext`."""
        kind = vector(element, self.lanes)
        return self.function.emit(kind, f"{conversion} {self} to {kind}")

    def choose(self, if_true: Any, if_false: Any) -> "Value":
        """Select by this condition."""
        values = [x for x in (if_true, if_false) if isinstance(x, Value)]
        model = values[0] if values else self.function.constant(0)
        choices = f"{model.like(if_true)}, {model.like(if_false)}"
        return self.function.emit(model.type, f"select {self}, {choices}")

    def shuffle(self, other: "Value", lanes: Sequence[int]) -> "Value":
        """Pick lanes from this vector followed by `other`."""
        mask = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        kind = f"<{len(lanes)} x {self.element}>"
        return self.function.emit(kind, f"shufflevector {self}, {other}, {mask}")

    def lane(self, index: int) -> "Value":
        """Return one lane."""
        if self.lanes == 1:
            return self
        return self.function.emit(self.element, f"extractelement {self}, i32 {index}")

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__ = _operator("sub", "fsub")
    __truediv__ = _operator("", "fdiv")
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")
    __lt__, __le__ = _operator("icmp slt", "fcmp olt"), _operator("icmp sle", "fcmp ole")
    __gt__, __ge__ = _operator("icmp sgt", "fcmp ogt"), _operator("icmp sge", "fcmp oge")
    __eq__ = _operator("icmp eq", "fcmp oeq")  # type: ignore[assignment]
    __ne__ = _operator("icmp ne", "fcmp une")  # type: ignore[assignment]

    def __invert__(self) -> "Value":
        return self ^ True


class Variable(Value):
    """A value that can be set again. Each use reads its latest."""

    @property
    def name(self) -> str:
        return self.function.emit(self.type, f"load {self.type}, ptr {self._name}").name

    def get(self) -> Value:
        """Return its value at this point."""
        return Value(self.function, self.type, self.name)

    def set(self, value: Any) -> None:
        """Give it a new value."""
        self.function.line(f"store {self.like(value)}, ptr {self._name}")


class Struct:
    """A record of 64-bit fields, which Python fills as a NumPy array and generated code reads."""

    def __init__(self, *fields: str) -> None:
        self.dtype = np.dtype([(field, np.int64) for field in fields])
        self.size = self.dtype.itemsize
        self.offsets = {field: 8 * position for position, field in enumerate(fields)}

    def __call__(self, address: Value, index: Any = 0) -> Any:
        """Return the record at `index` of an array, whose attributes load and store."""
        return _Record(self, address + index * self.size)


class _Record:
    def __init__(self, kind: Struct, address: Value) -> None:
        vars(self).update(_kind=kind, at=address)

    def address_of(self, field: str) -> Any:
        return self.at + self._kind.offsets[field]

    def __getattr__(self, field: str) -> Any:
        return self.at.function.load(self.address_of(field))

    def __setattr__(self, field: str, value: Any) -> None:
        self.at.function.store(self.address_of(field), value)


class Function:
    """A function being written. It returns 0 unless it says otherwise."""

    def __init__(self, module: "Module", name: str, arguments: int) -> None:
        self.module, self.name = module, name
        self.args = [Value(self, "i64", f"%arg{position}") for position in range(arguments)]
        self._slots: list[str] = []
        self._lines: list[str] = []

    def __str__(self) -> str:
        head = f"define i64 @{self.name}({', '.join(map(str, self.args))}) nounwind {{"
        return "\n".join([head, *self._slots, *self._lines, "  ret i64 0", "}"])

    def line(self, instruction: str) -> None:
        """Append an instruction that has no result."""
        self._lines.append(f"  {instruction}")

    def emit(self, type: str, instruction: str) -> Value:
        """Append an instruction, and return its result."""
        name = f"%v{len(self._lines)}"
        self.line(f"{name} = {instruction}")
        return Value(self, type, name)

    def constant(self, number: Any, type: str = "i64") -> Value:
        """Return a number, in every lane of `type`."""
        if isinstance(number, Value):
            return number
        model = Value(self, type, "")
        text = f"0x{struct.pack('>d', number).hex()}" if model.is_float else str(int(number))
        return Value(self, type, text if model.lanes == 1 else f"splat ({model.element} {text})")

    def pack(self, lanes: Sequence[Value]) -> Value:
        """Return a vector of these values."""
        if len(lanes) == 1:
            return lanes[0]
        packed = Value(self, vector(lanes[0].type, len(lanes)), "poison")
        for index, lane in enumerate(lanes):
            packed = self.emit(packed.type, f"insertelement {packed}, {lane}, i32 {index}")
        return packed

    def _slot(self, type: str) -> str:
        name = f"%slot{len(self._slots)}"
        self._slots.append(f"  {name} = alloca {type}")
        return name

    def variable(self, initial: Any) -> Variable:
        """Return a new variable."""
        value = self.constant(initial)
        variable = Variable(self, value.type, self._slot(value.type))
        variable.set(value)
        return variable

    def stack(self, words: int) -> Value:
        """Return the address of some 64-bit words that last as long as the call."""
        slot = self._slot(f"[{words} x i64], align 64")  # No vector then straddles cache lines.
        return self.emit("i64", f"ptrtoint ptr {slot} to i64")

    def pointer(self, address: Value) -> Value:
        """Return an address in the form that memory instructions take."""
        return self.emit("ptr", f"inttoptr {address} to ptr")

    def load(self, address: Value, type: str = "i64") -> Value:
        """Read memory, which need not be aligned."""
        return self.emit(type, f"load {type}, {self.pointer(address)}, align 1")

    def store(self, address: Value, value: Any) -> None:
        """Write memory, which need not be aligned."""
        self.line(f"store {self.constant(value)}, {self.pointer(address)}, align 1")

    def prefetch(self, address: Value) -> None:
        """Ask for memory that will soon be read. Any address will do: it is only a hint."""
        for_reading, to_keep, is_data = (self.constant(flag, "i32") for flag in (0, 3, 1))
        self.call(
            "llvm.prefetch.p0", self.pointer(address), for_reading, to_keep, is_data, returns="void"
        )

    def atomic(self, operation: str, address: Value, operand: Any = None) -> Value:
        """`load` a word that threads share, or `xchg`, `add` or `sub`; return its old value."""
        pointer = self.pointer(address)
        if operation == "load":
            return self.emit("i64", f"load atomic i64, {pointer} seq_cst, align 8")
        value = self.constant(operand)
        return self.emit("i64", f"atomicrmw {operation} {pointer}, {value} seq_cst")

    def call(self, callee: "Function | Value | str", *args: Any, returns: str = "i64") -> Value:
        """Call a function of the module, one at an address, or an external one by its name."""
        values = list(map(self.constant, args))
        if isinstance(callee, str):
            types = ", ".join(value.type for value in values)
            self.module.declarations[callee] = f"declare {returns} @{callee}({types})"
            target = f"@{callee}"
        else:
            target = (
                f"@{callee.name}" if isinstance(callee, Function) else self.pointer(callee).name
            )
        instruction = f"call {returns} {target}({', '.join(map(str, values))})"
        if returns == "void":
            self.line(instruction)
            return self.constant(0)
        return self.emit(returns, instruction)

    def _label(self, role: str) -> str:
        return f"{role}{len(self._lines)}"

    def _enter(self, label: str, by: str) -> None:
        self.line(by)
        self._lines.append(f"{label}:")

    def leave(self, result: Any = 0) -> None:
        """Return from the function."""
        returned = self.constant(result)
        self._enter(self._label("unreachable"), by=f"ret {returned}")

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """Run the block where `condition` holds."""
        then, after = self._label("then"), self._label("after")
        self._enter(then, by=f"br {condition}, label %{then}, label %{after}")
        yield
        self._enter(after, by=f"br label %{after}")

    @contextlib.contextmanager
    def loop(self, condition: Callable[[], Value]) -> Iterator[None]:
        """Run the block for as long as `condition()` holds."""
        head = self._label("loop")
        self._enter(head, by=f"br label %{head}")
        body, done = self._label("body"), self._label("done")
        self._enter(body, by=f"br {condition()}, label %{body}, label %{done}")
        yield
        self._enter(done, by=f"br label %{head}")

    def range(self, start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
        """A counted loop, whose body Python runs once to write it."""
        index = self.variable(start)
        with self.loop(lambda: index < stop):
            yield index.get()
            index.set(index + step)


class Module:
    """Functions that are compiled together."""

    def __init__(self) -> None:
        self.functions: list[Function] = []
        self.declarations: dict[str, str] = {}

    def function(self, name: str, arguments: int) -> Function:
        """Start a function."""
        self.functions.append(Function(self, name, arguments))
        return self.functions[-1]

    def __str__(self) -> str:
        return "\n\n".join([*map(str, self.functions), *self.declarations.values()])
