"""Keep a `state_dict` from being matched by position to parameters in another order."""

from collections.abc import Mapping
from typing import Any

from optimcore.params.parameters import Parameters

_KEY = "order"


def order_stamp(parameters: Parameters) -> dict[str, str]:
    """Return the entry that a `state_dict` needs if its names rest on the order of a set."""
    # A set of strings has the same order wherever strings have the same hashes.
    return {_KEY: str(hash(_KEY))} if parameters.ambiguous else {}


def check_order(saved: Mapping[str, Any]) -> None:
    """Refuse a `state_dict` that was stamped where the order may have been another."""
    if _KEY in saved and saved[_KEY] != str(hash(_KEY)):
        raise ValueError(
            "this state_dict comes from another process, and cannot tell its parameters apart: "
            "their names repeat, and their order may change between runs; in both processes, give "
            "the optimizer the model itself, or a dict of them"
        )
