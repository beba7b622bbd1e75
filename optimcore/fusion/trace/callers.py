"""Tell a user's code from ours. Ours is known to be sound, and pays for no guard of its own."""

import os
import sys
from pathlib import Path
from types import FrameType, FunctionType
from typing import Any

_PACKAGE = f"{Path(__file__).parents[2]}{os.sep}"
_SANDBOX = f"{_PACKAGE}fusion{os.sep}sandbox"
_PASSING_ON = (f"{_PACKAGE}fusion", f"{_PACKAGE}arrays")


def issued_by_user() -> bool:
    """Whether the operation that is being recorded was written outside this package."""
    return _is_users(sys._getframe(1), _PASSING_ON)


def called_by_user() -> bool:
    """Whether the function that asks was called from outside this package, directly."""
    return _is_users(sys._getframe(2), _SANDBOX)


def called_by_rule() -> bool:
    """As `called_by_user`, but false for array-api-compat, which our own helpers go through."""
    frame = sys._getframe(2)
    is_compat = str(dict.get(frame.f_globals, "__name__")).startswith("array_api_compat")
    return not is_compat and _is_users(frame, _SANDBOX)


def _is_users(frame: FrameType, skipped: str | tuple[str, ...]) -> bool:
    while frame.f_back and frame.f_code.co_filename.startswith(skipped):
        frame = frame.f_back
    return not frame.f_code.co_filename.startswith(_PACKAGE)


def is_pure(function: Any) -> bool:
    """Whether `function` is one of ours, and holds nothing that could be a user's."""
    is_plain = type(function) is FunctionType and not function.__closure__
    return is_plain and function.__code__.co_filename.startswith(_PACKAGE)
