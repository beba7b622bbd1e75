"""Checks of what the estimators hand to a user's functions, and of what those return."""

from collections.abc import Callable
from typing import Any

from optimcore import tree
from optimcore.arrays import namespace, pytrees
from optimcore.arrays.memory import HOST, place_of
from optimcore.arrays.namespace import Array, astype, dtype_name, is_array, is_number
from optimcore.arrays.wording import brief
from optimcore.tree import Tree


def require_callable(name: str, value: Any) -> None:
    """Refuse an argument that is no function."""
    if not callable(value):
        raise TypeError(f"{name} must be a function, not a {type(value).__name__}")


def derivative(caller: str, name: str, given: Any, meaning: str) -> Callable[..., Any]:
    """Return the function given as the keyword `name`, which stands in for differentiation."""
    if given is None:
        raise TypeError(
            f"{caller} needs the keyword {name}, because optimcore does not differentiate; "
            f"pass {name}=f, where f{meaning}"
        )
    require_callable(name, given)
    return given  # type: ignore[no-any-return]


def is_float(value: Any) -> bool:
    """Whether `value` is an array of real floating-point numbers."""
    return is_array(value) and "float" in dtype_name(value.dtype)


def float_arrays(name: str, values: Tree) -> Tree:
    """Check a point to differentiate at. Its Python numbers become arrays beside the others."""
    leaves = tree.leaves(values)
    if not leaves:
        raise ValueError(f"{name} must hold at least one array, not {brief(values)}")
    for path, leaf in zip(pytrees.paths(values), leaves, strict=True):
        if not is_number(leaf) and not is_float(leaf):
            raise TypeError(
                f"{name}{_indices(path)} must be an array of real floats, not {_kind(leaf)}; "
                "convert it to float32 or float64"
            )
    like = next((leaf for leaf in leaves if is_array(leaf)), HOST.zeros((), "float64"))
    return tree.map(lambda leaf: beside(name, leaf, like) if is_number(leaf) else leaf, values)


def beside(name: str, value: Any, like: Array) -> Array:
    """Return `value` in the library and dtype of `like`: a copy, as its buffer may be refilled."""
    if not is_number(value) and (not is_array(value) or not namespace.holds_reals(value)):
        raise TypeError(f"{name} must be real numbers or arrays of them, not {_kind(value)}")
    if namespace.library_of(value) is namespace.library_of(like):
        return astype(value, like.dtype) * 1
    return place_of(like).copy(value, like.dtype)


def one_number(name: str, value: Any, like: Array) -> Array:
    """Return `value`, which must be a scalar, as a 0-d array beside `like`."""
    number = beside(name, value, like)
    if number.ndim:
        raise ValueError(
            f"{name} must be one number, not an array of shape {tuple(number.shape)}; sum it"
        )
    return number


def shaped_like(name: str, values: Tree, like: Tree) -> Tree:
    """Return a copy of `values` beside `like`, whose structure and shapes it must have."""
    paths, wanted, structure = pytrees.flatten_with_path(like)
    found_paths, found, found_structure = pytrees.flatten_with_path(values)
    if found_paths != paths:
        raise ValueError(f"{name} must have the structure {structure}, not {found_structure}")
    arrays = [beside(name, value, leaf) for value, leaf in zip(found, wanted, strict=True)]
    for path, array, leaf in zip(paths, arrays, wanted, strict=True):
        if array.shape != leaf.shape:
            where = f" at {_indices(path)}" if path else ""
            raise ValueError(
                f"{name} must have shape {tuple(leaf.shape)}{where}, not {tuple(array.shape)}"
            )
    return structure.unflatten(arrays)


def _indices(path: tuple[Any, ...]) -> str:
    return "".join(f"[{step!r}]" for step in path)


def _kind(value: Any) -> str:
    return dtype_name(value.dtype) if is_array(value) else f"a {type(value).__name__}"
