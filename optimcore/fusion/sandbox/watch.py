"""Notice what a trace changes among the things that outlive a step."""

import operator
import types
from collections.abc import Iterator
from typing import Any

from optimcore.arrays.namespace import is_array
from optimcore.fusion.sandbox import contents, library
from optimcore.fusion.sandbox.guards import MISSING, Read
from optimcore.fusion.sandbox.stand_ins import StandIn, access_of
from optimcore.fusion.trace.tracer import Tracer


class Watch:
    """Objects, each with what it held when it was added."""

    def __init__(self) -> None:
        self._watched: dict[int, tuple[str, Read | None, Any, Any]] = {}

    def replica(self, read: Read, replica: Any) -> Any:
        """Watch the copy of a real object, and return it."""
        self._watched[id(replica)] = read.name, read, replica, _snapshot(replica)
        return replica

    def all_within(self, value: Any, name: str) -> None:
        """Watch all that a factory has made for its rule."""
        kind = type(value)
        if issubclass(kind, StandIn):
            is_fixed = not access_of(value).is_local
        elif kind in (types.FunctionType, Tracer):
            is_fixed = False
        else:
            is_fixed = value is MISSING or issubclass(kind, type) or library.is_pure(value)
        if is_fixed or library.is_immutable(value):
            return
        if id(value) not in self._watched:
            self._watched[id(value)] = name, None, value, _snapshot(value)
            for own_name, part in _parts(value) or ():
                self.all_within(part, own_name or name)

    def changed(self) -> Iterator[tuple[str, Read | None, Any]]:
        """Yield the name, any original, and the object itself, of each that may have changed."""
        for name, read, value, before in self._watched.values():
            now = _snapshot(value)
            if not isinstance(now, list):
                if now is None or now != before:
                    yield name, read, value
            elif len(now) != len(before) or any(map(operator.is_not, now, before)):
                kept = set(map(id, before))
                new = (own for own, part in _parts(value) or () if own and id(part) not in kept)
                yield next(new, name), read, value


def _parts(value: Any) -> list[tuple[Any, Any]] | None:
    if issubclass(type(value), StandIn):
        attributes = contents.attributes(access_of(value).value)
        return [(f"self.{name}", part) for name, part in attributes.items()]
    return contents.parts(value)


def _snapshot(value: Any) -> list[Any] | bytes | None:
    """Return what to compare, or `None` for an object that hides its state, such as an iterator."""
    if type(value) is Tracer:
        return [value.node]
    if (found := _parts(value)) is not None:
        return [part for _, part in found]
    return contents.bytes_of(value) if is_array(value) else None
