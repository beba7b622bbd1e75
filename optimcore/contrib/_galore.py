"""GaLore: another rule, run on low-rank projections of the gradients."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from optimcore.arrays import control, memory, validation
from optimcore.arrays.namespace import Array, Scalar, array_namespace, astype
from optimcore.transforms import base, combining, masking, matrices, scaling
from optimcore.transforms.adam import scale_by_adam
from optimcore.transforms.numerics import init_zeros, times
from optimcore.transforms.weight_decay import add_decayed_weights
from optimcore.tree import Tree
from optimcore.tree.averages import as_float


class GaLoreDimensionNumbers(NamedTuple):
    """The axes that make a matrix's rows, and those that make its columns. They must be all."""

    reduction_axis: Sequence[int] | int = 0
    output_axis: Sequence[int] | int = 1


class GaLoreState(NamedTuple):
    """The number of updates, the inner rule's state, and each matrix's basis."""

    count: Scalar
    base_optimizer_state: Any
    projector: Tree


@base.recorded
def scale_by_galore(
    rank: int = 128,
    update_proj_gap: int = 200,
    scale: float = 1.0,
    base_optimizer: base.GradientTransformation | None = None,
    weight_dimension_numbers: Any = None,
) -> base.GradientTransformation:
    """Run a rule on the leading singular directions of each gradient: `u = scale * P base(P' g)`.

    `P` has the first left singular vectors of a recent `g`. A wide matrix is projected from the
    right, and other parameters go straight to the rule. From Zhao et al., 2024, "GaLore:
    memory-efficient LLM training by gradient low-rank projection".

    The rule's state is kept when `P` is renewed. A momentum in it then meets vectors whose signs
    the array library chose, so that runs on two libraries may part there.

    Args:
        rank: The most directions to keep.
        update_proj_gap: The number of steps from one decomposition to the next.
        scale: Multiplies the projected updates.
        base_optimizer: The rule, which gets no parameters. The default is `scale_by_adam()`.
        weight_dimension_numbers: A tree like the parameters, with a `GaLoreDimensionNumbers` for
            each to project and `None` for the rest; a function that returns one; or one
            `GaLoreDimensionNumbers` for all with two axes or more. The default projects matrices.
    """
    rank = validation.whole("rank", rank, minimum=1)
    update_proj_gap = validation.whole("update_proj_gap", update_proj_gap, minimum=1)
    scale = validation.non_negative("scale", scale)
    inner = scale_by_adam() if base_optimizer is None else base_optimizer

    def each(function: Any, values: Tree, *rest: Tree) -> Tree:
        def with_view(axes: Any, x: Array, *others: Array) -> Array:
            if weight_dimension_numbers is None and x.ndim == 2:
                axes = GaLoreDimensionNumbers()
            is_projected = axes is not None and not (
                axes is weight_dimension_numbers and x.ndim < 2
            )
            view = _whole_view(x, axes) if is_projected else None
            return function(view, as_float(x), *others)

        return matrices.map_with_axes(with_view, weight_dimension_numbers, values, *rest)

    def no_basis(view: matrices.MatrixView | None, param: Array) -> Array:
        shape = (0, 0) if view is None else (max(view.shape[1:]), min(rank, *view.shape[1:]))
        return memory.zeros_beside(param, shape, param.dtype)

    def no_projection(view: matrices.MatrixView | None, param: Array) -> Array:
        if view is None:
            return init_zeros(param)
        _, rows, columns = view.shape
        kept = min(rank, rows, columns)
        shape = (kept, columns) if _is_tall(view) else (rows, kept)
        return memory.zeros_beside(param, shape, param.dtype)

    def init(params: Tree) -> GaLoreState:
        return GaLoreState(0, inner.init(each(no_projection, params)), each(no_basis, params))

    def update(updates: Tree, state: GaLoreState, params: Tree = None) -> tuple[Tree, GaLoreState]:
        def refreshed(view: matrices.MatrixView | None, g: Array, basis: Array) -> Array:
            if view is None or 0 in view.shape:
                return basis
            return astype(control.call(_leading_vectors, g, view, rank), basis.dtype)

        def restored(view: matrices.MatrixView | None, g: Array, basis: Array, u: Array) -> Array:
            return u if view is None else times(scale, control.call(_expand, u, basis, view))

        def projected(view: matrices.MatrixView | None, g: Array, basis: Array) -> Array:
            return g if view is None else control.call(_project, g, basis, view)

        bases = control.cond(
            state.count % update_proj_gap == 0,
            lambda: each(refreshed, updates, state.projector),
            lambda: state.projector,
        )
        small, base_state = inner.update(
            each(projected, updates, bases), state.base_optimizer_state
        )
        return each(restored, updates, bases, small), GaLoreState(
            state.count + 1, base_state, bases
        )

    return base.GradientTransformation(init, update)


def _whole_view(x: Array, axes: GaLoreDimensionNumbers) -> matrices.MatrixView:
    view = matrices.matrix_view(x.shape, axes)
    if sum(1 if isinstance(side, int) else len(side) for side in axes) != x.ndim:
        raise ValueError(f"{axes} must name every axis of the shape {view.original}")
    return view


def _is_tall(view: matrices.MatrixView) -> bool:
    return view.shape[1] >= view.shape[2]


def _leading_vectors(g: Array, view: matrices.MatrixView, rank: int) -> Array:
    matrix = matrices.finite_part(view.fold(g)[0, ...])
    left, _, right = array_namespace(g).linalg.svd(matrix, full_matrices=False)
    vectors = left if _is_tall(view) else matrices.adjoint(right)
    return vectors[:, : min(rank, vectors.shape[1])]


def _project(g: Array, basis: Array, view: matrices.MatrixView) -> Array:
    matrix = view.fold(g)[0, ...]
    return matrices.adjoint(basis) @ matrix if _is_tall(view) else matrix @ basis


def _expand(u: Array, basis: Array, view: matrices.MatrixView) -> Array:
    return view.unfold(basis @ u if _is_tall(view) else u @ matrices.adjoint(basis))


@base.recorded
def galore(
    learning_rate: base.ScalarOrSchedule,
    rank: int = 128,
    update_proj_gap: int = 200,
    scale: float = 1.0,
    base_optimizer: base.GradientTransformation | None = None,
    weight_decay: float = 0.0,
    mask: masking.MaskOrFn = None,
    weight_dimension_numbers: Any = None,
) -> base.GradientTransformationExtraArgs:
    """GaLore: `u = -learning_rate * (scale_by_galore(g) + weight_decay * p)`.

    From Zhao et al., 2024, "GaLore: memory-efficient LLM training by gradient low-rank projection".
    The rate may be a schedule. Arguments not listed below are those of `scale_by_galore` and
    `add_decayed_weights`.

    Args:
        base_optimizer: The rule for the projections, without a learning rate or a decay of weights.
            The default is `scale_by_adam()`.
    """
    return combining.chain(
        scale_by_galore(rank, update_proj_gap, scale, base_optimizer, weight_dimension_numbers),
        add_decayed_weights(weight_decay, mask),
        scaling.scale_by_learning_rate(learning_rate),
    )
