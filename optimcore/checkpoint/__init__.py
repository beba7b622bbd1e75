"""Save and resume a whole training run, as one safetensors file."""

import contextlib
import os
from pathlib import Path
from typing import Any

from optimcore.checkpoint import collective, divergence, replacing, sections, tensor_file
from optimcore.optimizers.optimizer import Optimizer


def save(path: str | os.PathLike[str], optimizer: Optimizer, extra: Any = None) -> None:
    """Write all that a run needs to resume. An earlier file stays whole until this one is.

    That is the parameters, the state, a pending accumulation, the loss scale, the average, the
    hyperparameters, the buffers, and the position of each `lr_scheduler` made for `optimizer`.
    Weights that have gained a NaN or an infinity do not replace a file. With `comm`, every rank
    must call this, and rank 0 writes the file, with its own buffers and `extra`.

    Args:
        path: The file.
        optimizer: The optimizer.
        extra: The caller's own state: JSON values and arrays, in any nesting.
    """
    _check_arguments("save", path, optimizer)
    with optimizer._lock, optimizer._training_weights():
        _check_optimizer("save", optimizer)
        if optimizer._ranks:
            collective.save(optimizer._ranks, Path(path), optimizer, extra)
        else:
            state = optimizer._stepper.current_state()
            tensors, metadata = sections.encode(optimizer, state, extra)
            divergence.refuse_to_replace(Path(path), tensors, state)
            tensor_file.write(Path(path), tensors, metadata)


def load(path: str | os.PathLike[str], optimizer: Optimizer) -> Any:
    """Resume from a file that `save` wrote. If anything does not fit, nothing is changed.

    Parameters are matched by name and overwritten in place. Schedules and options stay those of
    `optimizer`, unless they were assigned during the saved run; make its schedulers first. With
    `comm`, every rank must call this, and rank 0 reads the file.

    Args:
        path: The file.
        optimizer: An optimizer made as the saved one was.

    Returns:
        The `extra` that was saved, with NumPy arrays for its arrays.
    """
    _check_arguments("load", path, optimizer)
    with optimizer._lock, optimizer._training_weights():
        _check_optimizer("load", optimizer)
        if optimizer._ranks:
            return collective.load(optimizer._ranks, Path(path), optimizer)
        with tensor_file.reading(Path(path)) as file:
            return sections.restore(optimizer, sections.read(path, file), contextlib.nullcontext())


def _check_arguments(action: str, path: Any, optimizer: Any) -> None:
    is_optimizer = isinstance(optimizer, Optimizer)
    with optimizer._broadcast_errors() if is_optimizer else contextlib.nullcontext():
        if not is_optimizer or not isinstance(path, str | os.PathLike):
            raise TypeError(
                f"{action} takes a path and then an optimizer, not a {type(path).__name__} and a "
                f"{type(optimizer).__name__}"
            )
        if action == "save":
            replacing.check_file_name(path)


def _check_optimizer(action: str, optimizer: Optimizer) -> None:
    with optimizer._broadcast_errors():
        # A signal handler may save during a step: it finds that step done, or not begun.
        (optimizer._refuse_while_averaged if action == "save" else optimizer._refuse_while_busy)(
            action
        )
        if optimizer._stepper.parameters.ambiguous:
            raise ValueError(
                f"{action} cannot tell these parameters apart: their names repeat, and their order "
                "may change between runs; give the optimizer the model itself, or a dict of them"
            )
