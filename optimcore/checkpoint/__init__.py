"""Save and resume a whole training run, as one safetensors file."""

import contextlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from optimcore.checkpoint import documents, tensor_file
from optimcore.interrupts import uninterrupted
from optimcore.namespace import Array, dtype_name
from optimcore.optimizers import checks, snapshot
from optimcore.optimizers.optimizer import Optimizer
from optimcore.optimizers.snapshot import Stored

_FORMAT, _VERSION = "optimcore", 1
_SECTIONS: dict[str, type] = {"params": dict, **snapshot.PARTS, "schedulers": list, "extra": object}


def save(path: str | os.PathLike[str], optimizer: Optimizer, extra: Any = None) -> None:
    """Write all that a run needs to resume. An earlier file stays whole until this one is.

    That is the parameters, the state, a pending accumulation, the loss scale, the average, the
    numeric hyperparameters, and the position of each `lr_scheduler` made for `optimizer`.

    Args:
        path: The file.
        optimizer: The optimizer.
        extra: The caller's own state: JSON values and arrays, in any nesting.
    """
    _check_arguments("save", path, optimizer)
    parameters = optimizer._stepper.parameters
    arrays = checks.checked_parameters(parameters, parameters.data())
    sections = {
        "params": dict(zip(parameters.names, arrays, strict=True)),
        **snapshot.state_dict(optimizer._stepper, keep=lambda leaf: leaf),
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
    tensor_file.write(Path(path), tensors, metadata)


def load(path: str | os.PathLike[str], optimizer: Optimizer) -> Any:
    """Resume from a file that `save` wrote. If anything does not fit, nothing is changed.

    Parameters are matched by name and overwritten in place. Schedules and options stay those of
    `optimizer`; make its schedulers first.

    Args:
        path: The file.
        optimizer: An optimizer made as the saved one was.

    Returns:
        The `extra` that was saved, with NumPy arrays for its arrays.
    """
    _check_arguments("load", path, optimizer)
    with tensor_file.reading(Path(path)) as file:
        saved = _read_sections(path, file)
        arrays, write_parameters = _prepare_parameters(optimizer, saved["params"])
        write_state = snapshot.prepare_load(optimizer._stepper, saved, arrays)
        extra = documents.read_arrays(saved["extra"])
        with uninterrupted():
            _load_schedulers(
                list(optimizer._schedulers), documents.read_arrays(saved["schedulers"])
            )
            write_parameters()
            write_state()
    return extra


def _check_arguments(action: str, path: Any, optimizer: Any) -> None:
    if not isinstance(path, str | os.PathLike) or not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"{action} takes a path and then an optimizer, not a {type(path).__name__} and a "
            f"{type(optimizer).__name__}"
        )
    optimizer._refuse_while_averaged(action)
    if optimizer._stepper.parameters.ambiguous:
        raise ValueError(
            f"{action} cannot tell these parameters apart: their names repeat, and their order may "
            "change between runs; give the optimizer the model itself, or a dict of them"
        )


def _read_sections(path: Any, file: tensor_file.Reader) -> dict[str, Any]:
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
    arrays = checks.checked_parameters(parameters, parameters.data())
    found = [f"parameter {name!r} is extra" for name in saved if name not in parameters.names]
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
        position: place.copy(saved[name].read())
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


def _load_schedulers(schedulers: list[Any], saved: list[Any]) -> None:
    """Load all or none. Only a scheduler itself can tell whether a position suits it."""
    ours = [type(scheduler).__name__ for scheduler in schedulers]
    theirs = [entry.get("class") if isinstance(entry, dict) else None for entry in saved]
    if ours != theirs:
        snapshot.refuse([f"it has the schedulers {theirs}, and this optimizer has {ours}"])
    with contextlib.ExitStack() as undo:
        for scheduler, entry in zip(schedulers, saved, strict=True):
            undo.callback(scheduler.load_state_dict, scheduler.state_dict())
            scheduler.load_state_dict(entry.get("state"))
        undo.pop_all()
