"""Other frameworks' parameters: how they are read, written and cleared.

They are told apart by what they can do, never by their class, unless a framework registers itself.
"""

import copy
import itertools
import numbers
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from optimcore.arrays import tensors
from optimcore.arrays.memory import place_of
from optimcore.arrays.namespace import Array, is_array
from optimcore.arrays.wording import brief
from optimcore.params.nesting import MOST_LEVELS
from optimcore.params.param import Param
from optimcore.params.sparse_formats import is_sparse

_MOST_WRAPPERS = 4


class Adapter(NamedTuple):
    """How one kind of parameter is handled. `register_parameter_type` describes the fields."""

    read: Callable[[Any], tuple[Array, Array]]
    write: Callable[[Any, Array], None]
    clear: Callable[[Any], None] | None = None

    def pair(self, parameter: Any) -> tuple[Array, Array]:
        """Call `read`. A bare array of two rows would otherwise pass for data and gradient."""
        pair = self.read(parameter)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(
                f"the read function registered for {type(parameter).__name__} must return "
                f"(data, gradient), not this {type(pair).__name__}"
            )
        return pair


def tensor_data(tensor: Any) -> Array:
    """Return the tensor itself, as autograd sees no write to `.data`, or `None` if untrainable."""
    return None if tensors.is_lazy(tensor) or tensors.is_constant(tensor) else tensor


TENSOR = Adapter(lambda tensor: (tensor_data(tensor), tensor.grad), lambda *x: write_data(*x))
"""How `Parameters` reads PyTorch's tensors."""

_registered: dict[type, Adapter] = {}


def register_parameter_type(
    cls: type,
    read: Callable[[Any], tuple[Array, Array]],
    write: Callable[[Any, Array], None],
    clear: Callable[[Any], None] | None = None,
) -> None:
    """Let optimizers made from now on take instances of `cls`, and of its subclasses.

    This is needed only where `.data` and `.grad` do not lead to arrays.

    Args:
        cls: The framework's parameter class.
        read: `read(parameter)` returns its array and its gradient's array; either may be `None`.
            It is called at every step. A writable array is updated in place, so a copy is
            refused unless it is marked read-only.
        write: `write(parameter, array)` replaces an array that cannot be changed in place.
        clear: `clear(parameter)` is what `zero_grad` does. The default sets `.grad` to `None`.
    """
    if not isinstance(cls, type):
        raise TypeError(f"cls must be a class, not {brief(cls)}")
    if not (callable(read) and callable(write) and (clear is None or callable(clear))):
        raise TypeError("read, write and clear must be functions of a parameter")
    _registered[cls] = Adapter(read, write, clear)


def registered_adapter(value: Any) -> Adapter | None:
    """Return what was registered for the type of `value`."""
    if not _registered:
        return None
    return next((_registered[cls] for cls in type(value).__mro__ if cls in _registered), None)


def is_parameter(value: Any) -> bool:
    """Whether `value` is a parameter object rather than a plain array."""
    if registered_adapter(value) is not None:
        return True
    try:
        return hasattr(value, "grad") and hasattr(value, "data")
    except RuntimeError:  # Chainer's `.grad` cannot be read until it has been cleared.
        return hasattr(value, "data")


def _is_wrapper(value: Any) -> bool:
    # Arrays come first: NumPy's have a `.data` of their own, and so have SciPy's sparse ones.
    return not (is_array(value) or is_sparse(value)) and hasattr(value, "data")


def has_unstable_order(value: Any) -> bool:
    """Whether the framework of `value` may list its parameters differently in each process."""
    # DeZero, known by this method, keeps the attributes of a layer in a set.
    return hasattr(value, "cleargrad") and type(value) is not Scalars


def is_scalar(parameter: Any) -> bool:
    """Whether the data and the gradient of a framework's parameter are Python numbers."""
    # A gradient becomes a NumPy scalar as soon as one is among the inputs.
    return (
        not isinstance(parameter, Param)
        and isinstance(parameter.data, int | float)
        and isinstance(parameter.grad, numbers.Real)
    )


def unwrapped(value: Any) -> Any:
    """Return the array inside a framework's tensor. Anything else is returned as it is."""
    inner = value
    for _ in range(_MOST_WRAPPERS):
        if not _is_wrapper(inner):
            return inner
        inner = inner.data
    return value


def write_data(parameter: Any, array: Array) -> None:
    """Rebind a parameter's array."""
    if adapter := registered_adapter(parameter):
        adapter.write(parameter, array)
        return
    if tensors.is_tensor(parameter):
        if tensors.is_lazy(parameter):
            parameter.materialize(array.shape)
        parameter.data = place_of(parameter).copy(array, parameter.dtype)
        return
    while _is_wrapper(parameter.data):
        parameter = parameter.data
    is_number = type(parameter.data) in (int, float) or (
        is_parameter(parameter) and is_scalar(parameter)
    )
    parameter.data = array.item() if is_number else array


def can_write_gradient(parameter: Any) -> bool:
    """Whether `write_gradient` knows how. Registration says only how to read one."""
    attribute = getattr(type(parameter), "grad", None)
    is_fixed = isinstance(attribute, property) and attribute.fset is None
    return not is_fixed and registered_adapter(parameter) is None


def write_gradient(parameter: Any, array: Array) -> None:
    """Rebind a parameter's gradient. A wrapper around the old one may be shared, and is copied."""

    def rewrapped(old: Any) -> Any:
        if not _is_wrapper(old):
            return array.item() if type(old) in (int, float) or is_scalar(parameter) else array
        wrapper = copy.copy(old)
        wrapper.data = rewrapped(old.data)
        return wrapper

    parameter.grad = rewrapped(parameter.grad)


class Scalars:
    """Parameters whose data and gradients are Python numbers, as one parameter with a vector."""

    def __init__(self, members: list[Any], name: str | None) -> None:
        self.members, self.name = members, name
        self._data, self._grad = np.empty(len(members)), np.empty(len(members))

    @staticmethod
    def can_hold(value: Any) -> bool:
        """Whether `value` is such a parameter."""
        return is_parameter(value) and not registered_adapter(value) and is_scalar(value)

    @property
    def data(self) -> Array:
        """The members' values. What is written here reaches them through `store`."""
        return self._packed(self._data, [member.data for member in self.members], "data")

    @property
    def grad(self) -> Array:
        """The members' gradients."""
        return self._packed(self._grad, [member.grad for member in self.members], "grad")

    @grad.setter
    def grad(self, vector: Array) -> None:
        for member, value in zip(self.members, vector.tolist(), strict=True):
            member.grad = value

    def _packed(self, vector: Array, values: list[Any], field: str) -> Array:
        try:
            struct.pack_into(f"{len(values)}d", vector, 0, *values)
        except struct.error:
            odd = next(x for x in values if not isinstance(x, numbers.Real))
            raise TypeError(
                f"every .{field} of these scalar parameters must stay a number, not {brief(odd)}; "
                "clear gradients with zero_grad"
            ) from None
        return vector

    def store(self) -> None:
        """Write the vector back, as floats."""
        for member, value in zip(self.members, self._data.tolist(), strict=True):
            member.data = value

    def cleargrad(self) -> None:
        """Such frameworks add to `.grad`, so it goes back to 0."""
        for member in self.members:
            member.grad = 0


def by_name(pairs: Iterable[Any]) -> dict[str, Any]:
    """Return `(name, parameter)` pairs as a dict, which must lose none of them."""
    named: dict[str, Any] = {}
    for name, parameter in pairs:
        if named.setdefault(name, parameter) is not parameter:
            raise ValueError(
                f"two parameters are named {name!r}; give each a name of its own, or pass a list "
                "of them without names"
            )
    return named


def named_parameters(model: Any) -> dict[str, Any] | None:
    """Return the parameters of a model by name, or `None` if `model` is no model."""
    if callable(getattr(model, "named_parameters", None)):
        pairs = model.named_parameters()
        return by_name(pairs.items() if isinstance(pairs, Mapping) else pairs)
    lister = getattr(model, "parameters", None)
    if not callable(lister) and not callable(lister := getattr(model, "params", None)):
        return None
    if isinstance(listed := lister(), Mapping):
        return dict(listed)
    unnamed = {id(parameter): parameter for parameter in listed}
    paths = _attribute_paths(model, "", set(unnamed), set())
    named = by_name((path, unnamed.pop(identity)) for path, identity in paths)
    positions = (name for name in map(str, itertools.count()) if name not in named)
    return named | dict(zip(positions, unnamed.values(), strict=False))


def _attribute_paths(
    value: Any, path: str, wanted: set[int], seen: set[int], level: int = 0
) -> Iterator[tuple[str, int]]:
    if id(value) in seen or level > MOST_LEVELS:
        return
    seen.add(id(value))
    if id(value) in wanted:
        yield path, id(value)
        return
    children: Any = ()
    if isinstance(value, dict):
        children = value.items()
    elif isinstance(value, list | tuple):
        children = enumerate(value)
    elif not path or hasattr(value, "parameters") or hasattr(value, "params"):
        children = getattr(value, "__dict__", {}).items()
    for key, child in children:
        name = f"{path}.{key}" if path else str(key)
        yield from _attribute_paths(child, name, wanted, seen, level + 1)
