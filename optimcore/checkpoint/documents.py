"""Nested values as strict JSON, with their arrays set aside as named tensors."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from optimcore.arrays.memory import numpy_dtype
from optimcore.arrays.namespace import Array, dtype_name, is_array
from optimcore.checkpoint import tensor_file
from optimcore.optimizers.state.stored import Stored
from optimcore.params.nesting import check_nesting


def encode(value: Any, path: str, tensors: dict[str, Array]) -> Any:
    """Return `value` as JSON data, and add its arrays to `tensors`, named after their paths."""
    check_nesting(value, path)
    return _encode(value, path, tensors)


def _encode(value: Any, path: str, tensors: dict[str, Array]) -> Any:
    if isinstance(value, np.ndarray) and type(value) not in (np.ndarray, np.memmap):
        raise TypeError(
            f"{path} is a {type(value).__name__}, which would come back as a plain array; save "
            "np.asarray of it, and what else it holds, such as a mask, as another entry"
        )
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if (is_array(value) or isinstance(value, Stored)) and tensor_file.can_store(value):
        path = path.encode(errors="backslashreplace").decode()  # A name must be valid UTF-8.
        while path in tensors:  # A key may itself hold a slash.
            path += "'"
        tensors[path] = value
        return {"$tensor": path, "dtype": dtype_name(value.dtype)}
    if isinstance(value, list | tuple):
        entries = [_encode(item, f"{path}/{i}", tensors) for i, item in enumerate(value)]
        # `random.setstate` takes no list for a tuple.
        return entries if isinstance(value, list) else {"$tuple": entries}
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        items = {key: _encode(item, f"{path}/{key}", tensors) for key, item in value.items()}
        return {"$dict": items} if any(key.startswith("$") for key in items) else items
    if isinstance(value, Mapping):
        key = next(key for key in value if not isinstance(key, str))
        raise TypeError(f"{path} has the key {key!r}; a checkpoint's keys must be strings")
    kind = f"an array of {value.dtype}" if is_array(value) else f"a {type(value).__name__}"
    raise TypeError(
        f"{path} is {kind}, which a checkpoint cannot hold; use numbers, strings, None, arrays of "
        "numbers, lists, and dicts whose keys are strings"
    )


def decode(data: Any, file: tensor_file.Reader) -> Any:
    """The inverse of `encode`. Arrays come as `Stored`, and are not yet read."""
    if isinstance(data, list):
        return [decode(item, file) for item in data]
    if not isinstance(data, dict):
        return data
    if "$float" in data:
        return float(data["$float"])
    if "$tuple" in data:
        return tuple(decode(item, file) for item in data["$tuple"])
    if "$tensor" in data:
        name, dtype = data["$tensor"], data["dtype"]
        return Stored(
            file.shape(name, dtype), numpy_dtype(dtype), functools.partial(file.read, name, dtype)
        )
    return {key: decode(item, file) for key, item in data.get("$dict", data).items()}


def map_stored(function: Callable[[Stored], Any], value: Any) -> Any:
    """Replace each `Stored` by what `function` makes of it."""
    if isinstance(value, Stored):
        return function(value)
    if isinstance(value, dict):
        return {key: map_stored(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map_stored(function, item) for item in value)
    return value
