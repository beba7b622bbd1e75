"""`opt.norms`: read the recorded norms from their devices, and show them as a table."""

import collections
import html
import math
from collections.abc import Iterator, Mapping
from typing import Any

from optimcore.arrays.memory import place_of, to_numpy
from optimcore.optimizers.state.flat import NO_NORM, FlatState
from optimcore.optimizers.step.norms import Norms

_HEADER = ("parameter", *Norms._fields, "update/weight")
_MOST_ROWS, _LONGEST_NAME = 60, 48
_EMPTY = "no norms: no update has been recorded yet"


class NormTable(Mapping[str, Norms]):
    """The `Norms` of each parameter that the last update had a gradient for, by name.

    `print` shows every row. Its `repr` leaves out the middle of a long table.
    """

    def __init__(self, norms: dict[str, Norms]) -> None:
        self._norms = norms

    def __getitem__(self, name: str) -> Norms:
        return self._norms[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._norms)

    def __len__(self) -> int:
        return len(self._norms)

    def _rows(self) -> list[tuple[str, ...]]:
        return [(name, *(f"{x:.2e}" for x in (*own, _ratio(own)))) for name, own in self.items()]

    def __str__(self) -> str:
        return _aligned(self._rows())

    def __repr__(self) -> str:
        rows, half = [(_shortened(name), *rest) for name, *rest in self._rows()], _MOST_ROWS // 2
        if len(rows) <= _MOST_ROWS:
            return _aligned(rows)
        table = _aligned([*rows[:half], ("...",) * len(_HEADER), *rows[-half:]])
        return f"{table}\n{len(rows)} parameters; print() shows them all"

    def _repr_html_(self) -> str:
        if not self:
            return f"<p>{_EMPTY}</p>"

        def line(tag: str, name: str, *rest: str) -> str:
            first = f'<{tag} style="text-align: left">{html.escape(name)}</{tag}>'
            return f"<tr>{first}{''.join(f'<{tag}>{x}</{tag}>' for x in rest)}</tr>"

        body = "".join(line("td", *row) for row in self._rows())
        return (
            '<div style="max-height: 30em; overflow: auto"><table>'
            f"<thead>{line('th', *_HEADER)}</thead><tbody>{body}</tbody></table></div>"
        )


def _ratio(norms: Norms) -> float:
    return norms.update / norms.weight if norms.weight else norms.update and math.inf


def _shortened(name: str) -> str:
    half = (_LONGEST_NAME - 3) // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[:half]}...{name[-half:]}"


def _aligned(rows: list[tuple[str, ...]]) -> str:
    if not rows:
        return _EMPTY
    first, *widths = (max(map(len, column)) for column in zip(_HEADER, *rows, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, rest, widths)])
        for name, *rest in (_HEADER, *rows)
    )


def read(state: FlatState) -> NormTable:
    """Return the norms in `state`, with one transfer from each device."""
    parameters = state.parameters
    kept = zip(parameters.names, parameters.from_trees(state.whole().recorded_norms), strict=True)
    by_place: dict[Any, dict[str, Norms]] = collections.defaultdict(dict)
    for name, own in kept:
        if own is not None:
            by_place[place_of(own.grad)][name] = own
    found: dict[str, Norms] = {}
    for place, norms in by_place.items():
        with place.activated():
            values = to_numpy(place.xp.stack([x for own in norms.values() for x in own]))
        found |= dict(zip(norms, map(Norms._make, values.reshape(-1, 3).tolist()), strict=True))
    names = (name for name in parameters.names if name in found)
    return NormTable({name: found[name] for name in names if found[name].grad != NO_NORM})


class Reader:
    """With `record_norms`, the last update's `grad`, `update` and `weight` norms, by name.

    It prints as a table. A parameter that had no gradient has no entry, and none has before the
    first update or after a load. A micro-batch or a skipped update leaves the norms as they were.
    """

    # It has no `__set__`, so that it gives way to a subclass's own attribute.
    def __get__(self, optimizer: Any, owner: type | None = None) -> NormTable:
        if optimizer is None:
            return self  # type: ignore[return-value]
        with optimizer._lock:
            if not optimizer._options().record_norms:
                raise AttributeError("norms are not recorded; pass or assign record_norms=True")
            return read(optimizer._stepper.state)
