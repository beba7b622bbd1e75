"""State that is not a moving average of a parameter's shape."""

from optimcore import tree
from optimcore.arrays.namespace import (
    Array,
    array_namespace,
    device_of,
    is_number,
)
from optimcore.transforms.moments import (
    init_magnitude,
    times,
)
from optimcore.tree import Tree


def shape_of(leaf: Array) -> tuple[int, ...]:
    """Return the shape of an array or of a number."""
    return () if is_number(leaf) else tuple(leaf.shape)


def init_statistic(param: Array, shape: tuple[int, ...] = ()) -> Array:
    """Return real zeros of `shape` beside `param`, at least in float32."""
    if is_number(param):
        return 0.0
    zeros = array_namespace(param).zeros(shape, dtype=param.dtype, device=device_of(param))
    return init_magnitude(zeros)


def kept(values: Tree, slots: Tree) -> Tree:
    """Return a copy of `values` in the dtypes of `slots`. The caller may refill the originals."""
    return tree.cast_like(tree.map(lambda x: times(1.0, x), values), slots)
