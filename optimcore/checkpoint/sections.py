"""What a checkpoint holds: how it is taken from an optimizer, and put back."""

import contextlib
import json
from collections.abc import Callable
from typing import Any

from optimcore.arrays.interrupts import uninterrupted
from optimcore.arrays.namespace import Array, dtype_name
from optimcore.checkpoint import documents, tensor_file
from optimcore.optimizers.optimizer import Optimizer
from optimcore.optimizers.state import snapshot
from optimcore.optimizers.state.flat import FlatState
from optimcore.optimizers.state.stored import Stored
from optimcore.params import checks

_FORMAT, _VERSION = "optimcore", 1
_SECTIONS: dict[str, type] = {"params": dict, **snapshot.PARTS, "schedulers": list, "extra": object}


def encode(
    optimizer: Optimizer, state: FlatState, extra: Any
) -> tuple[dict[str, Array], dict[str, str]]:
    """Return the tensors and the metadata of a file."""
    parameters = optimizer._stepper.parameters
    arrays = checks.checked_parameters(parameters)
    sections = {
        "params": dict(zip(parameters.names, arrays, strict=True)),
        **snapshot.state_dict(optimizer._stepper, state, keep=lambda leaf: leaf),
        "schedulers": [
            {"class": type(scheduler).__name__, "state": scheduler.state_dict()}
            for scheduler in optimizer._schedulers
        ],
        "extra": extra,
    }
    tensors: dict[str, Array] = {}
    metadata = {"format": _FORMAT, "version": str(_VERSION)}
    for name, section in sections.items():
        metadata[name] = json.dumps(documents.encode(section, name, tensors))
    return tensors, metadata


def restore(
    optimizer: Optimizer, saved: dict[str, Any], checking: contextlib.AbstractContextManager[Any]
) -> Any:
    """Load what `read` returned, and return its `extra`. What can be refused runs in `checking`."""
    extra, schedulers = documents.map_stored(Stored.whole, (saved["extra"], saved["schedulers"]))
    with uninterrupted():
        with contextlib.ExitStack() as undo:
            with checking:
                arrays, write_parameters = _prepare_parameters(optimizer, saved["params"])
                write_state = snapshot.prepare_load(optimizer._stepper, saved, arrays)
                _load_schedulers(list(optimizer._schedulers), schedulers, undo)
            undo.pop_all()
        write_parameters()
        write_state()
    return extra


def read(path: Any, file: tensor_file.Reader) -> dict[str, Any]:
    """Check a whole file, and return its sections, with their arrays unread."""
    version = file.metadata.get("version", "")
    if file.metadata.get("format") != _FORMAT or not version.isdecimal():
        raise ValueError(f"{path} is not a checkpoint; load a file that optimcore.save wrote")
    if int(version) > _VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this optimcore reads up to {_VERSION}; "
            "install a newer one"
        )
    try:
        file.verify_metadata()
        saved = {
            name: documents.decode(json.loads(file.metadata[name]), file) for name in _SECTIONS
        }
        for name, kind in _SECTIONS.items():
            if not isinstance(saved[name], kind):
                raise ValueError(f"its {name!r} is not a {kind.__name__}")
        file.verify_tensors()
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} is damaged ({error}); load an earlier checkpoint") from None
    return saved


def _prepare_parameters(
    optimizer: Optimizer, saved: dict[str, Any]
) -> tuple[list[Array] | None, Callable[[], None]]:
    """Check them. Return the new arrays if some have no data yet, and a writer."""
    parameters = optimizer._stepper.parameters
    arrays = checks.checked_parameters(parameters)
    names = set(parameters.names)
    found = [f"parameter {name!r} is extra" for name in saved if name not in names]
    for name, array in zip(parameters.names, arrays, strict=True):
        stored = saved.get(name)
        if name not in saved or (stored is None and array is not None):
            found.append(f"parameter {name!r} is missing")
        elif stored is not None and not (isinstance(stored, Stored) and checks.is_floating(stored)):
            found.append(f"parameter {name!r} is not an array of floats")
        elif array is not None and _form(stored) != _form(array):
            found.append(f"parameter {name!r} has {_form(stored)}, and must have {_form(array)}")
    snapshot.refuse(found)

    place = snapshot.place_of_first(arrays)
    filled = {
        position: place.copy(saved[name].whole())
        for position, name in enumerate(parameters.names)
        if arrays[position] is None and saved[name] is not None
    }

    def write() -> None:
        for position, (name, array) in enumerate(zip(parameters.names, arrays, strict=True)):
            if array is not None:
                parameters.write(position, array, snapshot.read_for(saved[name], array))
            elif position in filled:
                parameters.write(position, None, filled[position])

    return [filled.get(i, array) for i, array in enumerate(arrays)] if filled else None, write


def _form(array: Any) -> str:
    """A parameter of another dtype would lose digits, or its rounding residual."""
    return f"shape {tuple(array.shape)} and dtype {dtype_name(array.dtype)}"


def _load_schedulers(schedulers: list[Any], saved: list[Any], undo: contextlib.ExitStack) -> None:
    """Only a scheduler itself can tell whether a position suits it, so it is loaded on trial."""
    ours = [type(scheduler).__name__ for scheduler in schedulers]
    theirs = [entry.get("class") if isinstance(entry, dict) else None for entry in saved]
    if ours != theirs:
        snapshot.refuse([f"it has the schedulers {theirs}, and this optimizer has {ours}"])
    for scheduler, entry in zip(schedulers, saved, strict=True):
        undo.callback(scheduler.load_state_dict, scheduler.state_dict())
        scheduler.load_state_dict(entry.get("state"))
