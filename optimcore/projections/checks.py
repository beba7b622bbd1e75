"""Checks that a set has a point, and that a tree can lie in it."""

import math
from collections.abc import Callable
from typing import Any

from optimcore import tree as trees
from optimcore.arrays import validation
from optimcore.arrays.namespace import Array, Scalar, Symbolic, is_number
from optimcore.transforms.numerics import shape_of
from optimcore.tree import Tree


def radius(scale: Any) -> Scalar:
    """Check the size of a ball. Infinity stands for no limit."""
    return _scale(scale, "a number, 0 or more", lambda x: x >= 0)


def finite_radius(scale: Any) -> Scalar:
    """Check the size of a sphere or a simplex."""
    return _scale(scale, "a finite number, 0 or more", lambda x: (x >= 0) & (x < math.inf))


def _scale(scale: Any, expected: str, holds: Callable[[Scalar], Any]) -> Scalar:
    expected += " (the set is empty otherwise)"
    # A hyperparameter is checked by building the rule, which does not call the projection.
    if isinstance(scale, Symbolic) and validation.is_known_to_fail(holds(scale)):
        raise ValueError(f"scale must be {expected}")
    return validation.real("scale", scale, expected, holds)


def require_alike(name: str, tree: Tree, other_name: str, other: Tree) -> None:
    """Refuse a `tree` whose structure or shapes are not those of `other`."""

    def compare(expected: Array, found: Any) -> None:
        if not (is_number(found) or hasattr(found, "shape")):
            raise ValueError(f"found {type(found).__name__} in place of an array")
        if shape_of(found) != shape_of(expected):
            raise ValueError(f"found shape {shape_of(found)} in place of {shape_of(expected)}")

    try:
        trees.map(compare, other, tree)
    except ValueError as error:
        raise ValueError(
            f"{name} must have the structure and the shapes of {other_name}: {error}"
        ) from None
