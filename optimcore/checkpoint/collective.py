"""Save and load with several ranks. Only rank 0 touches the file, and tensors travel in pieces."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from optimcore.arrays.namespace import Array
from optimcore.checkpoint import divergence, documents, sections, tensor_file
from optimcore.optimizers.optimizer import Optimizer
from optimcore.optimizers.state.stored import Stored, spans

if TYPE_CHECKING:
    from optimcore.distributed.ranks import Ranks


def save(ranks: "Ranks", path: Path, optimizer: Optimizer, extra: Any) -> None:
    """Have rank 0 write, and the others give it each piece that it asks for."""
    stepper: Any = optimizer._stepper
    with ranks.together("save") as invariants:
        stepper.current_state()
        # A Keras optimizer has ranks, but its steps and its state are those of one process.
        is_spread = stepper.options.comm is not None
        invariants |= (
            stepper.ready_to_save() if is_spread else {"the number of steps": stepper.steps}
        )
    state = stepper.whole_state() if is_spread else stepper.state
    with ranks.together("save"):
        tensors, metadata = sections.encode(optimizer, state, None if ranks.rank else extra)

    def ask(name: str, start: int, stop: int) -> Array:
        ranks.comm.bcast((name, start, stop))
        return tensors[name].read(start, stop)

    # Asking, rather than sending in a fixed order, lets a failed write end the exchange.
    with ranks.together("save"):
        if ranks.rank:
            while request := ranks.comm.bcast(None):
                tensors[request[0]].read(*request[1:])
        else:
            asking = {
                name: dataclasses.replace(tensor, read=functools.partial(ask, name))
                for name, tensor in tensors.items()
                if isinstance(tensor, Stored)
            }
            try:
                divergence.refuse_to_replace(path, tensors | asking, state)
                tensor_file.write(path, tensors | asking, metadata)
            finally:
                ranks.comm.bcast(None)


def load(ranks: "Ranks", path: Path, optimizer: Optimizer) -> Any:
    """Have rank 0 read, and each rank keep what it needs of each piece."""
    in_file: list[Stored] = []

    def numbered(tensor: Stored) -> Stored:
        in_file.append(tensor)
        return dataclasses.replace(tensor, read=len(in_file) - 1)  # type: ignore[arg-type]

    agreed: list[Exception] = []

    @contextlib.contextmanager
    def together(call: str) -> Iterator[None]:
        """As `ranks.together`, for blocks that may nest: ranks agree on an error only once."""
        try:
            try:
                yield
            except Exception as error:
                if not agreed:
                    ranks.agree({}, error)
                raise
            ranks.agree({"the call": call})
        except Exception as error:
            agreed.append(error)
            raise

    def shared(tensor: Any) -> Stored:
        def stream(start: int, stop: int) -> Iterator[Array]:
            # Each rank may want other elements, so all of them go by.
            for low, high in spans(tensor.size, tensor.dtype.itemsize):
                with together("load, reading a tensor"):
                    if ranks.rank:
                        piece = np.empty(high - low, tensor.dtype)
                    else:
                        piece = in_file[tensor.read].read(low, high)
                ranks.comm.Bcast(piece.view(np.uint8))
                if len(wanted := piece[max(start - low, 0) : max(stop - low, 0)]):
                    yield wanted

        def read(start: int, stop: int) -> Array:
            kept, filled = np.empty(stop - start, tensor.dtype), 0
            for piece in stream(start, stop):
                kept[filled : filled + len(piece)] = piece
                filled += len(piece)
            return kept

        return Stored(tensor.shape, tensor.dtype, read, stream)

    with contextlib.ExitStack() as stack:
        unread = None
        with ranks.together("load") as invariants:
            # The options decide which tensors a rank will ask for.
            invariants |= optimizer._stepper.options.but_comm()
            invariants["the options of groups and overrides"] = [
                sorted(x.items()) for x in optimizer._hyperparameters.static_args.local_options
            ]
            if not ranks.rank:
                file = stack.enter_context(tensor_file.reading(path))
                unread = documents.map_stored(numbered, sections.read(path, file))
        saved = documents.map_stored(shared, ranks.comm.bcast(unread))
        return sections.restore(optimizer, saved, together("load"))
