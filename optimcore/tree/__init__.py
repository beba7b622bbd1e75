"""Helpers for trees: arrays nested in dicts, lists and tuples. `None` is an empty tree."""

from optimcore.tree.arithmetic import add, add_scale, clip, conj, div, mul, real, scale, sub, where
from optimcore.tree.averages import (
    bias_correction,
    update_infinity_moment,
    update_moment,
    update_moment_per_elem_norm,
)
from optimcore.tree.casting import cast, cast_like, dtype
from optimcore.tree.core import Tree, leaves, map
from optimcore.tree.creation import (
    batch_shape,
    full_like,
    ones_like,
    random_like,
    split_key_like,
    zeros_like,
)
from optimcore.tree.reductions import allclose, max, min, norm, size, sum, vdot
from optimcore.tree.states import get, get_all_with_path, map_params, set

__all__ = [
    "Tree",
    "add",
    "add_scale",
    "allclose",
    "batch_shape",
    "bias_correction",
    "cast",
    "cast_like",
    "clip",
    "conj",
    "div",
    "dtype",
    "full_like",
    "get",
    "get_all_with_path",
    "leaves",
    "map",
    "map_params",
    "max",
    "min",
    "mul",
    "norm",
    "ones_like",
    "random_like",
    "real",
    "scale",
    "set",
    "size",
    "split_key_like",
    "sub",
    "sum",
    "update_infinity_moment",
    "update_moment",
    "update_moment_per_elem_norm",
    "vdot",
    "where",
    "zeros_like",
]
