"""The functions of `optimcore.tree`, under optax's longer and older names."""

import math
from typing import TYPE_CHECKING

from optimcore import tree as trees
from optimcore.arrays.namespace import Scalar
from optimcore.tree import Tree
from optimcore.tree.states import NamedTupleKey as NamedTupleKey

tree_add = trees.add
tree_add_scale = trees.add_scale
tree_allclose = trees.allclose
tree_batch_shape = trees.batch_shape
tree_bias_correction = trees.bias_correction
tree_cast = trees.cast
tree_cast_like = trees.cast_like
tree_clip = trees.clip
tree_conj = trees.conj
tree_div = trees.div
tree_dtype = trees.dtype
tree_full_like = trees.full_like
tree_get = trees.get
tree_get_all_with_path = trees.get_all_with_path
tree_map_params = trees.map_params
tree_max = trees.max
tree_min = trees.min
tree_mul = trees.mul
tree_norm = trees.norm
tree_ones_like = trees.ones_like
tree_random_like = trees.random_like
tree_real = trees.real
tree_scale = trees.scale
tree_set = trees.set
tree_size = trees.size
tree_split_key_like = trees.split_key_like
tree_sub = trees.sub
tree_sum = trees.sum
tree_update_infinity_moment = trees.update_infinity_moment
tree_update_moment = trees.update_moment
tree_update_moment_per_elem_norm = trees.update_moment_per_elem_norm
tree_vdot = trees.vdot
tree_where = trees.where
tree_zeros_like = trees.zeros_like

tree_add_scalar_mul = trees.add_scale
tree_scalar_mul = trees.scale


def tree_l1_norm(tree: Tree, squared: bool = False) -> Scalar:
    """Return the sum of the elements' magnitudes, or its square."""
    return trees.norm(tree, 1, squared)


def tree_l2_norm(tree: Tree, squared: bool = False) -> Scalar:
    """Return the Euclidean norm of all the elements, or its square."""
    return trees.norm(tree, 2, squared)


def tree_linf_norm(tree: Tree, squared: bool = False) -> Scalar:
    """Return the largest magnitude of an element, or its square."""
    return trees.norm(tree, math.inf, squared)


if not TYPE_CHECKING:  # A type checker cannot read a computed list, and needs none.
    __all__ = ["NamedTupleKey", *(name for name in dir() if name.startswith("tree_"))]
