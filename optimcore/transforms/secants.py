"""L-BFGS's estimate of the inverse Hessian, in the compact form.

The rows of `S` are the moves, and those of `Y` the changes that they made to the gradient. `R`
holds `<s_i, y_j>` wherever step `i` is no later than step `j`. Each loop of the two-loop recursion
is then one triangular system in `R`, between two matrix-vector products. From Byrd, Nocedal and
Schnabel, 1994, "Representations of quasi-Newton matrices and their use in limited memory methods".

`S` and `Y` are lists of blocks of rows. A block is a tree like the parameters, with one more axis.
"""

import functools
import math
import operator

from optimcore import tree
from optimcore.arrays.memory import place_of
from optimcore.arrays.namespace import (
    Array,
    Scalar,
    array_namespace,
    astype,
    device_of,
    is_complex,
    library_of,
)
from optimcore.transforms import numerics
from optimcore.tree import Tree


def times_inverse_hessian(
    vector: Tree,
    along_s: Array,
    s: list[Tree],
    y: list[Tree],
    rho: Array,
    r_inverse: Array,
    gamma: Scalar,
) -> Tree:
    """Return `H vector`, given `along_s = project(s, vector)`. `H` starts as `gamma * I`.

    In this order it needs no `Y Y'`, and rounding in `R` cannot make `H` indefinite. The small
    arrays may be on the host while the trees are on a device.
    """
    xp = array_namespace(rho)
    alpha = r_inverse @ along_s
    vector = numerics.scaled(gamma, _add_rows(vector, -alpha, y))
    residual = alpha / xp.where(rho == 0, 1.0, rho) - _beside(rho, project(y, vector))
    return _add_rows(vector, residual @ r_inverse, s)


def project(blocks: list[Tree], vector: Tree, *more: Array) -> Array:
    """Return the inner product of each row with `vector`, and then the 0-d arrays `more`."""
    xp = array_namespace(blocks, more)
    vector = tree.map(lambda x: xp.reshape(x, (math.prod(numerics.shape_of(x)),)), vector)
    parts = [_products(block, vector) for block in blocks] + [x[None] for x in more]
    return xp.concat(parts) if len(parts) > 1 else parts[0]


def inverse_of_r(s: Tree, y: Tree, rho: Array, oldest: Scalar) -> Array:
    """Return the inverse of `R` beside `rho`, for a ring that starts at the row `oldest`.

    A `rho` of 0 leaves a step out. Each round joins the inverses of two neighbouring runs of steps,
    which needs no solver, and holds for rows in any order.
    """
    xp = array_namespace(rho)
    products = _beside(rho, _products(s, tree.map(lambda rows: _matrix(rows).T, y)))
    age = (xp.arange(rho.shape[0], device=device_of(rho)) - oldest) % rho.shape[0]
    row, column = age[:, None], age[None, :]
    inverse = xp.where(row == column, rho[:, None], 0.0)
    products, distance = xp.where(row < column, products, 0.0), row ^ column
    for level in range((rho.shape[0] - 1).bit_length()):
        inverse = inverse - inverse @ xp.where(distance >> level == 1, products, 0.0) @ inverse
    return inverse


def _beside(like: Array, x: Array) -> Array:
    is_there = library_of(x) is library_of(like)
    return astype(x, like.dtype) if is_there else place_of(like).copy(x, like.dtype)


def _matrix(rows: Array) -> Array:
    return array_namespace(rows).reshape(rows, (rows.shape[0], math.prod(rows.shape[1:])))


def _products(block: Tree, columns: Tree) -> Array:
    """Sum `rows @ columns` over the leaves. A complex number counts as two real ones."""
    xp = array_namespace(block)

    def product(rows: Array, x: Array) -> Array:
        x = astype(x, rows.dtype)
        return xp.real(_matrix(rows) @ xp.conj(x)) if is_complex(rows) else _matrix(rows) @ x

    return functools.reduce(operator.add, tree.leaves(tree.map(product, block, columns)))


def _add_rows(vector: Tree, weights: Array, blocks: list[Tree]) -> Tree:
    xp, first = array_namespace(blocks), tree.leaves(blocks)[0]
    if library_of(weights) is not library_of(first):
        weights = _beside(numerics.coordinate_zeros(blocks[0], (0,)), weights)

    def added(x: Array, *leaves: Array) -> Array:
        stop = 0
        for rows in leaves:
            start, stop = stop, stop + rows.shape[0]
            total = astype(weights[start:stop], rows.dtype) @ _matrix(rows)
            x = x + xp.reshape(total, rows.shape[1:])
        return x

    return tree.map(added, vector, *blocks)
