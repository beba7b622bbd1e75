"""What an entry in the table of cases is. Nothing here imports a peer library."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


class Call:
    """A call of a public name, to be made in optimcore or in a peer. Arguments may be calls too."""

    def __init__(self, name, /, *args, **kwargs):
        self.name, self.args, self.kwargs = name, args, kwargs

    def function(self, library):
        for part in self.name.split("."):
            library = getattr(library, part)
        return library

    def keywords(self, library):
        return {name: _made(value, library) for name, value in self.kwargs.items()}

    def make(self, library, *leading, **options):
        args = _made(self.args, library)
        return self.function(library)(*leading, *args, **{**self.keywords(library), **options})

    def __str__(self):
        keywords = (f"{name}={_shown(value)}" for name, value in self.kwargs.items())
        return f"{self.name}({','.join([*map(_shown, self.args), *keywords])})"


def _made(value, library):
    if isinstance(value, list | tuple):
        return type(value)(_made(item, library) for item in value)
    if isinstance(value, dict):
        return {key: _made(item, library) for key, item in value.items()}
    return value.make(library) if isinstance(value, Call) else value


def _shown(value):
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_shown, value))}]"
    if isinstance(value, dict):
        return "tree"
    return str(getattr(value, "__name__", value))


@dataclass(frozen=True)
class Case:
    """One public name with one set of arguments.

    Attributes:
        call: How to make it.
        peer: Where the peer has no such call, or we depart from it: another call that gives the
            right numbers, or a function of the peer's module that returns what such a call would.
        steps: Enough to reach every branch.
        extra: `extra(params, grads, step)` gives the keywords of `update`, in any library.
        random: It draws numbers, which are not the peer's.
        shapes: The parameters' shapes, where the usual ones do not suit it.
        complex: Whether it takes complex parameters.
        missing: Whether it takes a step in which a gradient is missing.
    """

    call: Call
    peer: Call | Callable[[Any], Any] | None = None
    steps: int = 12
    extra: Callable[..., dict] | None = field(default=None, kw_only=True)
    random: bool = field(default=False, kw_only=True)
    shapes: dict | None = field(default=None, kw_only=True, hash=False)
    complex: bool = field(default=True, kw_only=True)
    missing: bool = field(default=True, kw_only=True)

    def keywords(self, params, grads, step):
        return self.extra(params, grads, step) if self.extra else {}

    def make_peer(self, library):
        peer = self.peer or self.call
        return peer.make(library) if isinstance(peer, Call) else peer(library)

    def __str__(self):
        return str(self.call)


@dataclass(frozen=True)
class Function(Case):
    """A transformation, checked against optax."""


@dataclass(frozen=True)
class Class(Case):
    """An optimizer class, checked against PyTorch's, or against optax where `peer` is given.

    Attributes:
        extra_keys: What its state has beyond PyTorch's.
    """

    extra_keys: tuple[str, ...] = ()


@dataclass(frozen=True)
class Schedule(Case):
    """A schedule, checked against optax at each of `steps` counts."""

    steps: int = 25


@dataclass(frozen=True)
class Refusal:
    """A call that must raise a `ValueError` or a `TypeError` whose text matches `message`."""

    call: Call
    message: str

    def __str__(self):
        return str(self.call)
