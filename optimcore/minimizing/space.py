"""The user's tree of arrays, as the one flat vector that a solver works on."""

import itertools
import math
import numbers
from typing import Any, NamedTuple

import numpy as np

from optimcore.arrays import namespace, pytrees
from optimcore.arrays.memory import HOST, Place, native_dtype, place_of, to_numpy
from optimcore.arrays.namespace import Array, dtype_name, is_array
from optimcore.arrays.wording import brief
from optimcore.params import checks, forms, sparse, sparse_formats
from optimcore.tree import Tree
from optimcore.tree.differences import at, difference

FLOAT64_EPS, FLOAT32_EPS = 2.0**-52, 2.0**-23
_NARROW_EPS = {"float32": FLOAT32_EPS, "float16": 2.0**-10, "bfloat16": 2.0**-7}


class Leaf(NamedTuple):
    """One array of the tree, and the part of the vector that holds it."""

    path: tuple[Any, ...]
    shape: tuple[int, ...]
    dtype: Any
    place: Place
    part: slice

    @property
    def host_dtype(self) -> np.dtype[Any]:
        """The dtype as NumPy spells it."""
        return namespace.numpy_dtype(dtype_name(self.dtype))

    @property
    def eps(self) -> float:
        """The dtype's precision."""
        return precision(self.dtype)


class Space:
    """The structure, shapes, dtypes and devices of `x0`.

    The vector is float32 or float64. It lives beside the first array, or in NumPy if that array's
    library cannot write in place.
    """

    def __init__(self, x0: Tree, name: str = "x0") -> None:
        if _is_numbers(x0):  # As in SciPy, these stand for one array.
            x0 = np.atleast_1d(np.asarray(x0))
        paths, given, self.structure = pytrees.flatten_with_path(x0)
        first = next(filter(is_array, given), np.zeros(()))
        arrays = [
            _floating(_real(name + at(path), leaf), first, is_array(leaf))
            for path, leaf in zip(paths, given, strict=True)
        ]
        ends = [0, *itertools.accumulate(math.prod(array.shape) for array in arrays)]
        self.size = ends[-1]
        if not self.size:
            raise ValueError(f"{name} holds no numbers")
        self.leaves = [
            Leaf(path, tuple(array.shape), native_dtype(array), place_of(array), slice(*part))
            for path, array, part in zip(paths, arrays, itertools.pairwise(ends), strict=True)
        ]
        place = place_of(first)
        self.place = place if place.library in ("cupy", "torch") else HOST
        self.xp = self.place.xp
        self.eps = max(leaf.eps for leaf in self.leaves)
        is_wide = min(leaf.eps for leaf in self.leaves) <= FLOAT64_EPS
        self.dtype = self.xp.float64 if is_wide else self.xp.float32
        is_flat = self.structure.is_leaf() and self.leaves[0].shape == (self.size,)
        self._is_vector = is_flat and place is HOST and self.leaves[0].dtype == self.dtype
        self.start = self.vector(self.structure.unflatten(arrays), name)
        if not self.is_finite(self.start):
            raise ValueError(f"{name} holds a NaN or an infinity")

    def vector(self, tree: Tree, name: str) -> Array:
        """Return a new vector with the numbers of a tree like `x0`."""
        is_plain = self._is_vector and type(tree) is np.ndarray
        if is_plain and tree.shape == (self.size,) and tree.dtype == self.dtype:
            return tree.copy()
        try:
            given = self.structure.flatten_up_to(tree)
        except ValueError:
            found = difference(self.structure, tree)
            raise ValueError(f"{name} must have the structure of the point: {found}") from None
        pieces = []
        for leaf, value in zip(self.leaves, given, strict=True):
            if sparse_formats.is_sparse(value):
                spec = checks.Spec(leaf.shape, leaf.dtype, leaf.place)
                value = sparse.checked_dense(forms.dotted(leaf.path) or "x", value, spec)
            array = _real(name + at(leaf.path), value)
            shape = tuple(array.shape)
            if shape != leaf.shape and not math.prod(shape) == math.prod(leaf.shape) == 1:
                raise ValueError(
                    f"{name}{at(leaf.path)} has the shape {shape}, but the point has {leaf.shape}"
                )
            pieces.append(self.xp.reshape(self.moved(array), (math.prod(shape),)))
        return pieces[0] if len(pieces) == 1 else self.xp.concat(pieces)

    def moved(self, array: Array) -> Array:
        """Return a copy of any array, in the vector's dtype and place."""
        return self.place.copy(array, self.dtype)

    def views(self, vector: Array) -> Tree:
        """Return a tree that shares the memory of `vector`."""
        return self.structure.unflatten(self._pieces(vector))

    def tree(self, vector: Array) -> Tree:
        """Return a tree of new arrays like those of `x0`, which the user may keep or change."""
        if self._is_vector:  # SciPy's only form, where a walk would cost more than the copy.
            return vector.copy()
        pairs = zip(self.leaves, self._pieces(vector), strict=True)
        return self.structure.unflatten(leaf.place.copy(piece, leaf.dtype) for leaf, piece in pairs)

    def _pieces(self, vector: Array) -> list[Array]:
        return [self.xp.reshape(vector[leaf.part], leaf.shape) for leaf in self.leaves]

    def rounded(self, values: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        """Return the float64 vector that `fun` would see for this one of NumPy's."""
        pieces = [values[leaf.part].astype(leaf.host_dtype) for leaf in self.leaves]
        return np.concatenate([piece.astype(np.float64) for piece in pieces])

    def is_finite(self, vector: Array) -> bool:
        """Whether `vector` has no NaN and no infinity."""
        return bool(self.xp.all(self.xp.isfinite(vector)))


def on_host(array: Any) -> np.ndarray[Any, Any]:
    """Return any library's array, or numbers, as float64 in NumPy. It may share memory."""
    return np.asarray(array if type(array) is np.ndarray else to_numpy(array), np.float64)


def precision(dtype: Any) -> float:
    """Return the epsilon of any library's dtype, and float64's for what is finer or exact."""
    return _NARROW_EPS.get(dtype_name(dtype), FLOAT64_EPS)


def _is_numbers(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_numbers, value))
    return isinstance(value, numbers.Number)


def _real(name: str, value: Any) -> Array:
    """Return `value` as an array that no autograd follows."""
    array = value if is_array(value) else np.asarray(value)
    if not namespace.holds_reals(array):
        raise TypeError(f"{name} must hold real numbers, not {brief(value)}")
    return array.detach() if hasattr(array, "detach") else array


def _floating(array: Array, first: Array, was_array: bool) -> Array:
    """Make integers floats, and put a Python number beside the tree's first array."""
    if not was_array:
        return place_of(first).copy(array, native_dtype(_floating(first, first, True)))
    if "float" in dtype_name(array.dtype):
        return array
    return place_of(array).copy(array, namespace.widest_float(array))
