"""Look into a checkpoint without an optimizer."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from optimcore.checkpoint import documents, sections, tensor_file
from optimcore.optimizers.classes import schedule_free
from optimcore.optimizers.state.stored import Stored


class Tensors(Mapping[str, Any]):
    """Arrays by name. Each access reads a new one from the file."""

    def __init__(self, stored: dict[str, Any], fetch: Callable[[Any], Any]) -> None:
        self._stored, self._fetch = stored, fetch

    def __getitem__(self, name: str) -> Any:
        return self._fetch(self._stored[name])

    def __contains__(self, name: object) -> bool:
        return name in self._stored

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)

    def __repr__(self) -> str:
        size = sum(x.size for x in self._stored.values() if isinstance(x, Stored))
        names = [*map(repr, list(self)[:3]), "..."][: len(self)]
        return f"<{len(self)} by name, {size:,} elements: {', '.join(names)}>" if self else "<none>"


class _Source:
    """The open file. It is closed when nothing refers to it any more."""

    def __init__(self, path: Path) -> None:
        self.path, self._lock, stack = path, threading.RLock(), contextlib.ExitStack()
        self.close = weakref.finalize(self, stack.close)
        self.file = stack.enter_context(tensor_file.reading(path))

    def fetch(self, value: Any) -> Any:
        with self._lock:
            if not self.close.alive:
                raise ValueError(f"{self.path} has been closed; call optimcore.read again")
            with sections.reporting_damage(self.path):
                return documents.map_stored(Stored.whole, value)


class Checkpoint:
    """What `read` returns. Arrays are NumPy's, and are read and checked at each access.

    Attributes:
        params: The parameters that had data, by name.
        average: What `averaged()` would put in their place. It is empty if there is no average.
        buffers: The buffers, by name.
        steps: The number of updates applied.
        groups: For each group, its parameters' names.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._source = source = _Source(Path(path))
        try:
            saved = sections.read(path, source.file, lazily=True)
            with sections.reporting_damage(path):
                params = {name: x for name, x in saved["params"].items() if x is not None}
                self.params = Tensors(params, source.fetch)
                self.average = Tensors(_average(saved, params), source.fetch)
                self.buffers = Tensors(saved.get("buffers", {}), source.fetch)
                self.steps: int = saved["optimizer"]["steps"]
                self.groups: list[list[str]] = saved["groups"]
                self._extra = saved["extra"]
        except BaseException:
            self.close()
            raise

    @functools.cached_property
    def extra(self) -> Any:
        """The `extra` that was saved."""
        return self._source.fetch(self._extra)

    def close(self) -> None:
        """Close the file now. Arrays that have been read stay valid."""
        self._source.close()

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, *error: Any) -> None:
        self.close()

    def __repr__(self) -> str:
        parts = {"params": self.params, "average": self.average, "buffers": self.buffers}
        lines = [f"Checkpoint {str(self._source.path)!r} at step {self.steps}"]
        return "\n  ".join(lines + [f"{name}: {part!r}" for name, part in parts.items() if part])


def _average(saved: dict[str, Any], params: dict[str, Stored]) -> dict[str, Stored]:
    if saved["rule"] == schedule_free.AdamWScheduleFree.__name__:
        return {name: _schedule_free(x, saved["state"][name]) for name, x in params.items()}
    kept = {name: own["average"] for name, own in saved["state"].items() if "average" in own}
    if not kept and "average_bias" not in saved["optimizer"]:
        return {}
    # Until its first update the average is the weights, which may have been loaded since.
    if saved["optimizer"].get("average_bias", saved["optimizer"]["steps"] == 0) == 1:
        return params
    return {name: _cast(kept.get(name, x), x.dtype) for name, x in params.items()}


def _schedule_free(weights: Stored, own: dict[str, Any]) -> Stored:
    def read(*span: int) -> Any:
        needed = {key: x for key, x in own.items() if not key.startswith("exp_avg_sq")}
        values = documents.map_stored(lambda x: x.read(*span), needed)
        return schedule_free.average_of(weights.read(*span), values)

    return Stored(weights.shape, weights.dtype, read)


def _cast(tensor: Stored, dtype: Any) -> Stored:
    return Stored(tensor.shape, dtype, lambda *span: tensor.read(*span).astype(dtype, copy=False))


def read(path: str | os.PathLike[str]) -> Checkpoint:
    """Open a file that `save` wrote, without an optimizer.

    The file stays open until the result is dropped, closed, or its `with` block ends. So its
    tensors are those of this file, even after a save has replaced `path`. A damaged one raises
    `ValueError` when it is read. With several ranks, this is not a collective call.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"read takes a path, not a {type(path).__name__}")
    return Checkpoint(path)
