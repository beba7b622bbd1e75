"""New trees with the form of another: constant, or random."""

from collections.abc import Callable
from typing import Any

from optimcore.arrays import namespace, pytrees, randomness
from optimcore.arrays.control import call
from optimcore.arrays.memory import zeros_beside
from optimcore.arrays.namespace import Array, Scalar, array_namespace
from optimcore.tree.core import Tree, map


def zeros_like(tree: Tree, dtype: Any = None) -> Tree:
    """Return a tree of zeros with the shapes and devices of `tree`, and its dtypes or `dtype`."""

    def zeros(leaf: Array) -> Array:
        if namespace.is_number(leaf):
            return 0.0
        wanted = leaf.dtype if dtype is None else namespace.dtype_beside(leaf, dtype)
        if isinstance(leaf, namespace.Symbolic):
            return namespace.library_of(leaf).zeros_like(leaf, dtype=wanted)
        # NumPy's `zeros` touches no memory until it is used; its `zeros_like` writes all of it.
        return zeros_beside(leaf, leaf.shape, wanted)

    return map(zeros, tree)


def ones_like(tree: Tree, dtype: Any = None) -> Tree:
    """Return a tree of ones with the shapes and devices of `tree`, and its dtypes or `dtype`."""
    return full_like(tree, 1.0, dtype)


def full_like(tree: Tree, fill_value: Scalar, dtype: Any = None) -> Tree:
    """Return a tree like `tree` that is `fill_value` everywhere, in its dtypes or `dtype`."""

    def filled(zeros: Array) -> Array:
        if namespace.is_number(zeros):
            return fill_value
        if namespace.is_array(fill_value):
            return zeros + namespace.astype(fill_value, zeros.dtype)
        return namespace.library_of(zeros).full_like(zeros, fill_value)

    return map(filled, zeros_like(tree, dtype))


def snapshot_of(tree: Tree) -> Tree:
    """Return a copy that later writes to `tree` do not reach. A fused step needs none."""

    def copy(leaf: Array) -> Array:
        if isinstance(leaf, namespace.Symbolic) or not namespace.is_array(leaf):
            return leaf
        method = getattr(leaf, "copy", None) or getattr(leaf, "clone", None)
        return method() if method else array_namespace(leaf).asarray(leaf, copy=True)

    return map(copy, tree)


def batch_shape(tree: Tree, shape: tuple[int, ...] = ()) -> Tree:
    """Return `tree` with each leaf broadcast along new leading axes of this `shape`."""
    xp = array_namespace(tree)

    def batched(leaf: Array) -> Array:
        array = xp.asarray(leaf) if namespace.is_number(leaf) else leaf
        return xp.broadcast_to(array, (*shape, *array.shape))

    return map(batched, tree)


def split_key_like(rng_key: randomness.Key, target_tree: Tree) -> Tree:
    """Return a tree like `target_tree` of independent integer keys, made from `rng_key`."""
    return _keys_like(randomness.check_key("rng_key", rng_key), target_tree, 0)


def _keys_like(key: randomness.Key, tree: Tree, count: Scalar) -> Tree:
    structure, first = pytrees.structure(tree), randomness.next_position()
    return structure.unflatten(call(randomness.split_key, key, structure.num_leaves, first, count))


def random_like(
    rng_key: randomness.Key,
    target_tree: Tree,
    sampler: str | Callable[[int, tuple[int, ...], Any], Array] = "normal",
    dtype: Any = None,
    *,
    count: Scalar = 0,
) -> Tree:
    """Return random arrays with the shapes of `target_tree`, which a key and a count fix.

    Each leaf's are independent. With a named sampler they are drawn inside a fused step's kernels.

    Args:
        rng_key: An integer, 0 or more, or a JAX key.
        target_tree: Gives the shapes, the devices and the dtypes.
        sampler: `"normal"`, `"uniform"`, `"rademacher"`, or a pure function
            `sampler(key, shape, dtype)` that returns an array for an integer key.
        dtype: The dtype of every leaf, in place of its own.
        count: Which of the key's draws to make. A rule passes its count of steps, for fresh noise.
    """
    rng_key, count = randomness.check_key("rng_key", rng_key), randomness.check_count(count)
    like = target_tree if dtype is None else zeros_like(target_tree, dtype)
    if not callable(sampler):
        return randomness.draw_like(like, rng_key, count, sampler)
    keys = _keys_like(rng_key, like, count)
    return map(lambda leaf, key: call(sampler, key, tuple(leaf.shape), leaf.dtype), like, keys)
