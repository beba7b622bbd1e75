"""Let `pickle` take the built-in transformations, whose two functions are closures.

Such a closure is stored as its place in our source and the values that it captured. A user's own
function is left to the pickler, which takes it by name or says that it cannot.
"""

import copyreg
import functools
import importlib
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

from optimcore.transforms.base import GradientTransformation, GradientTransformationExtraArgs


def register() -> None:
    """Tell `pickle` and `copy` how to take a transformation apart."""
    for kind in (GradientTransformation, GradientTransformationExtraArgs):
        copyreg.pickle(kind, lambda tx: (type(tx), tuple(map(_portable, tx))))


class _Closure:
    """Stands for a function while it is pickled or copied, and comes back as that function."""

    def __init__(self, function: FunctionType) -> None:
        self.function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)  # A shallow copy keeps the stand-in itself.

    def __deepcopy__(self, memo: dict[int, Any]) -> FunctionType:
        return self.function

    def __reduce__(self) -> Any:
        function = self.function
        captured = [cell.cell_contents for cell in function.__closure__ or ()]
        values = _portable((captured, function.__defaults__, function.__kwdefaults__))
        return _rebuilt, (function.__globals__["__name__"], _key(function.__code__), *values)


def _portable(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_portable, value))
    if type(value) is dict:
        return {key: _portable(item) for key, item in value.items()}
    return _Closure(value) if is_our_function(value) and "<" in value.__qualname__ else value


def is_our_function(value: Any) -> bool:
    """Whether `value` is a function of this package, whose closure we may look into."""
    return type(value) is FunctionType and value.__globals__["__name__"].startswith("optimcore.")


def _key(code: CodeType) -> tuple[Any, ...]:
    return code.co_name, code.co_firstlineno, code.co_freevars, code.co_names, code.co_code


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)


@functools.cache
def _codes_in(module: Any) -> dict[tuple[Any, ...], CodeType]:
    return {_key(code): code for code in _nested(module.__spec__.loader.get_code(module.__name__))}


def _rebuilt(
    module_name: str, key: tuple[Any, ...], captured: list[Any], defaults: Any, keywords: Any
) -> FunctionType:
    module = importlib.import_module(module_name)
    if (code := _codes_in(module).get(key)) is None:
        raise ValueError(
            "this rule was pickled with another release of optimcore or of Python; to carry a run "
            "between releases, use optimcore.save and optimcore.load"
        )
    function = FunctionType(code, vars(module), None, defaults, tuple(map(CellType, captured)))
    function.__kwdefaults__ = keywords
    return function
