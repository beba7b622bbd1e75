"""Values and lists in error messages, short enough to fit on a screen."""

from collections.abc import Iterable, Mapping
from typing import Any

_MOST_CHARACTERS = 120
_MOST_ITEMS = 8


def shortened(text: str, most: int = _MOST_CHARACTERS) -> str:
    """Return `text`, or if it is long, its two ends on one line."""
    if len(text) <= most:
        return text
    head, tail = text[: most * 2 // 3], text[-most // 4 :]
    return " ".join(f"{head} ... {tail}".split())


def brief(value: Any) -> str:
    """Return `repr(value)`, or if it is long, what kind of thing `value` is."""
    text, kind = repr(value), type(value).__name__
    if len(text) <= _MOST_CHARACTERS:
        return text
    if isinstance(value, Mapping):
        return f"<{kind} with the keys {some(value)}>"
    if isinstance(shape := getattr(value, "shape", None), tuple):
        return f"<{kind} of shape {tuple(shape)}>"
    return shortened(text)


def some(items: Iterable[Any]) -> str:
    """Write the first few items as a list, and count the others."""
    items = list(items)
    shown = ", ".join(shortened(repr(item), 80) for item in items[:_MOST_ITEMS])
    more = len(items) - _MOST_ITEMS
    return f"[{shown}] and {more} more" if more > 0 else f"[{shown}]"


def missing_and_extra(expected: Iterable[Any], found: Iterable[Any]) -> str:
    """Name what only one of two collections has. The text is empty if they are alike."""
    expected, found = dict.fromkeys(expected), dict.fromkeys(found)
    missing, extra = (
        [x for x in expected if x not in found],
        [x for x in found if x not in expected],
    )
    parts = (("lacks", missing), ("has the extra", extra))
    return ", and ".join(f"{verb} {some(items)}" for verb, items in parts if items)
