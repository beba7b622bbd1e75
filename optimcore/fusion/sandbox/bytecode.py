"""The two things that stand-ins cannot notice, and where a function mentions a name."""

import dis
import linecache
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import NamedTuple


class Line(NamedTuple):
    """A line of a user's code."""

    code: CodeType
    number: int

    def __str__(self) -> str:
        text = linecache.getline(self.code.co_filename, self.number).strip()
        return f"{self.code.co_filename}:{self.number}" + (f" ({text})" if text else "")


def instructions(code: CodeType) -> Iterator[tuple[dis.Instruction, Line]]:
    """Yield the instructions of a function, and then of the functions that it defines."""
    starts, number = dict(dis.findlinestarts(code)), code.co_firstlineno
    for instruction in dis.get_instructions(code):
        number = starts.get(instruction.offset) or number
        if instruction.opname != "EXTENDED_ARG":
            yield instruction, Line(code, number)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions(constant)


def first_unsafe(code: CodeType) -> tuple[str, str, Line] | None:
    """Find a `try`, or an `is` that is not about `None`. Say what it does, and what to write."""
    last, last_value = "", None
    for instruction, line in instructions(code):
        name = instruction.opname
        # Python 3.10 marks where a `try` starts, and later versions where any handler does.
        if name == "SETUP_FINALLY" or (last == "PUSH_EXC_INFO" and name != "WITH_EXCEPT_START"):
            return "it catches errors, which kernels do not raise", "test with if", line
        if name == "IS_OP" and (last, last_value) != ("LOAD_CONST", None):
            return "it compares by `is`, which a traced value fails", "use == or a plain if", line
        last, last_value = name, instruction.argval
    return None


def mention(codes: Iterable[CodeType], name: str) -> Line | None:
    """Return a line that assigns to `name`, or else reads it, if possible outside its factory."""
    found = [
        ((name in line.code.co_cellvars, instruction.opname.startswith("LOAD")), line)
        for code in codes
        for instruction, line in instructions(code)
        if instruction.argval == name and instruction.opname.startswith(("LOAD", "STORE", "DELETE"))
        if instruction.opname not in ("LOAD_CONST", "LOAD_CLOSURE")
    ]
    return min(found, key=lambda pair: pair[0])[1] if found else None
