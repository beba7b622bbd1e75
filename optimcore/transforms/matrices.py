"""Arrays of any rank as stacks of matrices, for rules that work on rows and columns."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from optimcore import tree
from optimcore.arrays.namespace import Array, array_namespace, is_complex
from optimcore.tree import Tree
from optimcore.tree.core import made_for


class MatrixView(NamedTuple):
    """How an array becomes a stack of matrices.

    Attributes:
        original: The array's shape.
        order: Its axes: those of the stack, of the rows, and of the columns.
        shape: The number of matrices, of their rows, and of their columns.
        axes: Those of the rows and of the columns.
    """

    original: tuple[int, ...]
    order: tuple[int, ...]
    shape: tuple[int, int, int]
    axes: tuple[int, ...]

    def fold(self, x: Array) -> Array:
        """Return the stack. Axes that `x` has before the original ones are kept."""
        leading = x.shape[: x.ndim - len(self.original)]
        return array_namespace(x).reshape(_permuted(x, self.order), (*leading, *self.shape))

    def unfold(self, stack: Array) -> Array:
        """Undo `fold`."""
        shape = (*stack.shape[:-3], *(self.original[axis] for axis in self.order))
        x = array_namespace(stack).reshape(stack, shape)
        return _permuted(x, tuple(map(self.order.index, range(len(self.order)))))


def _permuted(x: Array, order: tuple[int, ...]) -> Array:
    """Reorder the last axes."""
    kept = x.ndim - len(order)
    return array_namespace(x).permute_dims(x, (*range(kept), *(kept + axis for axis in order)))


def matrix_view(shape: Sequence[int], numbers: Any) -> MatrixView:
    """Return the view whose rows are `numbers.reduction_axis` and columns `numbers.output_axis`."""
    shape, rank = tuple(shape), len(shape)
    rows, columns = ([axes] if isinstance(axes, int) else list(axes) for axes in numbers)
    named = [axis % rank for axis in rows + columns if -rank <= axis < rank]
    if rank < 2 or len(set(named)) != len(rows + columns):
        raise ValueError(
            f"{numbers} must name distinct axes of an array with two or more, "
            f"and does not fit the shape {shape}"
        )
    others = [axis for axis in range(rank) if axis not in named]
    count, height, width = (math.prod(shape[i] for i in axes) for axes in (others, rows, columns))
    return MatrixView(shape, (*others, *named), (count, height, width), tuple(named))


def map_with_axes(function: Callable[..., Any], numbers: Any, values: Tree, *rest: Tree) -> Tree:
    """Map `function(dimension numbers or None, leaf, ...)` over trees.

    `numbers` is a tree like `values`, or a prefix of it, or a function of `values` that gives one.
    """
    return tree.map(
        lambda axes, *subtrees: tree.map(lambda *leaves: function(axes, *leaves), *subtrees),
        made_for(values, numbers),
        values,
        *rest,
        is_leaf=lambda node: node is None or hasattr(node, "reduction_axis"),
    )


def adjoint(x: Array) -> Array:
    """Return the conjugate transpose of each matrix."""
    xp = array_namespace(x)
    return xp.matrix_transpose(xp.conj(x) if is_complex(x) else x)


def finite_part(x: Array) -> Array:
    """Return `x` with zeros for NaN and infinity, on which NumPy's decompositions raise."""
    xp = array_namespace(x)
    return xp.where(xp.isfinite(x), x, xp.zeros_like(x))
