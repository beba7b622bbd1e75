"""The link from an optimizer to its `lr_scheduler`s, by which a checkpoint finds them."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any


class Attached:
    """The schedulers made for an optimizer, in order, for as long as anyone else holds them."""

    def __init__(self, schedulers: Iterable[Any] = ()) -> None:
        self._references = list(map(weakref.ref, schedulers))

    def append(self, scheduler: Any) -> None:
        """Attach one more."""
        self._references = list(map(weakref.ref, [*self, scheduler]))

    def __iter__(self) -> Iterator[Any]:
        return (held for reference in self._references if (held := reference()) is not None)

    def __reduce__(self) -> Any:
        return Attached, (list(self),)
