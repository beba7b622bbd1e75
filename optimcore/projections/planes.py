"""Sets that are given by one vector: its line, and the planes and half-spaces across it."""

import math

from optimcore import tree as trees
from optimcore.arrays import validation
from optimcore.arrays.namespace import Scalar, array_namespace, is_complex
from optimcore.projections.checks import require_alike
from optimcore.projections.l2 import direction_and_length
from optimcore.projections.leaves import floating, restored, widened
from optimcore.transforms.complex import require_real
from optimcore.tree import Tree


def projection_vector(x: Tree, a: Tree) -> Tree:
    """Return the nearest multiple of `a`: `a * vdot(a, x) / vdot(a, a)`.

    Args:
        a: The direction of the line: a tree like `x`, not all zeros.
    """
    x = floating(x)
    unit, _ = _normal(x, a)
    return restored(trees.scale(trees.vdot(unit, widened(x, x)), unit), x)


def projection_hyperplane(x: Tree, a: Tree, b: Scalar) -> Tree:
    """Return the nearest `y` with `vdot(a, y) = b`: `x + a * (b - vdot(a, x)) / vdot(a, a)`.

    Args:
        a: The normal: a tree like `x`, not all zeros.
        b: The value of the inner product on the plane.
    """
    return _towards_plane(floating(x), a, b, only_down=False)


def projection_halfspace(x: Tree, a: Tree, b: Scalar) -> Tree:
    """Return `x` if `vdot(a, x) <= b`, and otherwise the nearest point where the two are equal.

    Args:
        a: The outward normal: a tree like `x`, not all zeros.
        b: The largest inner product.
    """
    x = floating(x)
    require_real(x, "a half-space")
    return _towards_plane(x, a, b, only_down=True)


def _towards_plane(x: Tree, a: Tree, b: Scalar, only_down: bool) -> Tree:
    b = validation.real("b", b)
    unit, length = _normal(x, a)
    wide = widened(x, x)
    distance = b / length - trees.vdot(unit, wide)
    if only_down:
        distance = array_namespace(distance).minimum(distance, 0.0)
    return restored(trees.add_scale(wide, distance, unit), x)


def _normal(x: Tree, a: Tree) -> tuple[Tree, Scalar]:
    """Check `a`, and return its direction and its length."""
    require_alike("a", a, "x", x)
    a = floating(a)
    pairs = zip(trees.leaves(x), trees.leaves(a), strict=True)
    if any(is_complex(normal) and not is_complex(leaf) for leaf, normal in pairs):
        raise TypeError("a is complex where x is real; make x complex too")
    wide = widened(a, x)
    if not trees.size(x):
        return wide, 1.0
    largest = trees.norm(wide, ord=math.inf)
    if validation.is_known_to_fail((largest > 0) & (largest < math.inf)):
        raise ValueError(
            "a must be finite and not all zeros, or it gives no direction, "
            f"but its largest magnitude is {largest}"
        )
    return direction_and_length(wide)
