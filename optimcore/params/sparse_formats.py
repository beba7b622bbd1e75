"""Read other libraries' sparse gradients as `Rows`."""

from typing import Any

from optimcore.arrays.sparse import Rows


def is_sparse(value: Any) -> bool:
    """Whether `as_rows` takes `value`."""
    return isinstance(value, Rows)


def as_rows(what: str, value: Any, shape: tuple[int, ...]) -> Rows:
    """Return the rows of the sparse gradient `what`, for a parameter of this shape."""
    return value  # type: ignore[no-any-return]
