"""Arrays of a model that are not trained, such as batch-norm statistics."""

from typing import Any


def find(params: Any, buffers: Any) -> Any:
    """Return what an optimizer keeps in order to save and load them."""
    return buffers
