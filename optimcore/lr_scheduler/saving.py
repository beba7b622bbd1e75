"""A scheduler's attributes as JSON values, and back."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from optimcore.arrays.wording import brief


def to_json(name: str, value: Any) -> Any:
    """Return a copy of `value`. Of a function, only its plain attributes are kept."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        return [to_json(f"{name}[{index}]", item) for index, item in enumerate(value)]
    if isinstance(value, dict) and all(type(key) is str for key in value):
        return {key: to_json(f"{name}[{key!r}]", item) for key, item in value.items()}
    if _saves_itself(value):
        return value.state_dict()
    if callable(value):
        attributes = getattr(value, "__dict__", {})
        return {key: to_json(key, item) for key, item in attributes.items() if _is_plain(item)}
    raise TypeError(
        f"{name} is a {type(value).__name__}, which has no JSON form; keep it as numbers, lists "
        "and dicts with string keys, or override state_dict and load_state_dict"
    )


def from_json(name: str, saved: Any, like: Any) -> Any:
    """Return `saved` in the form of `like`. Schedulers and functions are restored in place."""
    if _saves_itself(like):
        like.load_state_dict(saved)
        return like
    if callable(like):
        _require(isinstance(saved, Mapping), name, saved, "that of a function")
        if saved:
            vars(like).update(to_json(name, dict(saved)))
        return like
    if isinstance(like, np.ndarray):
        return np.asarray(saved, like.dtype)
    if isinstance(like, list | tuple):
        _require(isinstance(saved, list | tuple), name, saved, "a list")
        if len(saved) == len(like):
            items = [from_json(f"{name}[{i}]", saved[i], item) for i, item in enumerate(like)]
        else:
            _require(_is_plain(list(like)), name, saved, f"a list of {len(like)}")
            items = to_json(name, saved)
        return items if isinstance(like, list) else tuple(items)
    if isinstance(like, dict) and isinstance(saved, Mapping):
        return {key: from_json(f"{name}[{key!r}]", saved[key], like.get(key)) for key in saved}
    if isinstance(like, numbers.Real):
        _require(isinstance(saved, numbers.Real), name, saved, "a number")
    return to_json(name, saved)


def _saves_itself(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(type(key) is str and _is_plain(item) for key, item in value.items())
    if isinstance(value, list):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, bool | int | float | str)


def _require(holds: bool, name: str, saved: Any, expected: str) -> None:
    if not holds:
        raise ValueError(f"the saved {name} must be {expected}, not {brief(saved)}")
