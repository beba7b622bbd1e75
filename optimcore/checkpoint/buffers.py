"""Put the buffers of a checkpoint back: in place, or through their model."""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

import optree

from optimcore.arrays.namespace import dtype_name, is_array
from optimcore.arrays.tensors import is_lazy
from optimcore.optimizers.state import snapshot
from optimcore.optimizers.state.filling import Filling
from optimcore.optimizers.state.flat import own_copy
from optimcore.optimizers.state.stored import Stored
from optimcore.params import frameworks
from optimcore.params.buffers import Buffer


def prepare_load(
    buffers: dict[str, Buffer], saved: dict[str, Any], filling: Filling, undo: contextlib.ExitStack
) -> list[Callable[[], None]]:
    """Check them, and return what to call after `filling`. A model is loaded on trial."""
    if not saved:
        return []
    found = [
        f"buffer {name!r} is extra, so pass the model or buffers="
        for name in saved
        if name not in buffers
    ]
    for name, buffer in buffers.items():
        if name not in saved:
            found.append(f"buffer {name!r} is missing")
        elif is_lazy(buffer.held):
            found.append(f"buffer {name!r} has no shape yet, so run one forward pass first")
        elif is_array(buffer.value):
            # A model may start a buffer empty, and size it when it is loaded.
            is_sized = buffer.model is None or 0 not in buffer.value.shape
            if is_sized and (theirs := _form(saved[name])) != (ours := _form(buffer.value)):
                found.append(f"buffer {name!r} has {theirs}, and must have {ours}")
    snapshot.refuse(found)

    rebind: list[Callable[[], None]] = []
    by_model: dict[int, dict[str, Buffer]] = {}
    for name, buffer in buffers.items():
        if buffer.model is not None:
            by_model.setdefault(id(buffer.model), {})[name] = buffer
        elif (array := filling.add(buffer.value, saved[name])) is not buffer.value:
            rebind.append(functools.partial(frameworks.write_data, buffer.held, array))
    for own in by_model.values():
        model = next(iter(own.values())).model
        before = {x.key: _like(x.held, optree.tree_map(own_copy, x.value)) for x in own.values()}
        after = {x.key: _like(x.held, saved[name]) for name, x in own.items()}
        undo.callback(_load_into, model, before)
        try:
            _load_into(model, after)
        except (RuntimeError, KeyError, TypeError, ValueError) as error:
            snapshot.refuse([f"the model refused its buffers ({error})"])
    return rebind


def _form(value: Any) -> str:
    if not is_array(value) and not isinstance(value, Stored):
        return f"type {type(value).__name__}"
    return f"shape {tuple(value.shape)} and dtype {dtype_name(value.dtype)}"


def _like(held: Any, saved: Any) -> Any:
    """Return `saved` in the wrapper, the library and the device of `held`."""
    if type(saved) is dict:
        inner = held if isinstance(held, dict) else {}
        return {key: _like(inner.get(key), item) for key, item in saved.items()}
    if type(saved) in (list, tuple):
        items = dict(enumerate(held)) if isinstance(held, list | tuple) else {}
        return type(saved)(_like(items.get(i), item) for i, item in enumerate(saved))
    if not is_array(held) and hasattr(held, "data"):
        wrapper = copy.copy(held)
        wrapper.data = _like(held.data, saved)
        return wrapper
    if not isinstance(saved, Stored):
        return saved
    return own_copy(saved.whole(), like=held) if is_array(held) else saved.whole()


def _load_into(model: Any, buffers: dict[Any, Any]) -> None:
    entries = copy.copy(model.state_dict())  # PyTorch keeps its layers' versions on this dict.
    entries.update(buffers)
    model.load_state_dict(entries)
