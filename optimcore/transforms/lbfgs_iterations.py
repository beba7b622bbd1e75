"""The rule of the class `LBFGS`: several iterations in one update, with PyTorch's numbers."""

import math
from functools import partial
from typing import Any, NamedTuple

from array_api_compat import is_cupy_array

from optimcore import tree
from optimcore.arrays import namespace, pytrees, validation
from optimcore.arrays.cuda import readable
from optimcore.arrays.namespace import Array, Scalar, array_namespace, library_of, on_numbers
from optimcore.arrays.wording import brief
from optimcore.transforms import base, line
from optimcore.transforms.lbfgs import MOST_SECANTS
from optimcore.transforms.lbfgs_history import History
from optimcore.transforms.numerics import coordinate_zeros, init_zeros, stacked_zeros
from optimcore.transforms.strong_wolfe import strong_wolfe
from optimcore.tree import Tree

# A secant with less would make the estimate of the Hessian indefinite, or nearly singular.
_LEAST_CURVATURE = 1e-10


@base.marked(evaluates_loss=True, loads_defaults=True)
class LBFGSState(NamedTuple):
    """What `LBFGS` remembers, mostly under PyTorch's names.

    Attributes:
        func_evals: The number of evaluations of the loss.
        n_iter: The number of iterations.
        d: The last direction, or zeros if the last update's first search found nothing.
        t: The step that was taken along it, or else the step to try next.
        prev_grad: The gradient before that step.
        H_diag: The scale of the first estimate of the inverse Hessian.
        num_old: How many rows of the next three are in use. They are rings.
        old_stps: The moves.
        old_dirs: The changes that they made to the gradient.
        ro: The reciprocals of the inner products of those two.
        oldest: The row of the oldest.
        r_inverse: The inverse of the triangle of the inner products of all moves and changes,
            oldest first. If it is a number, the next update computes it.
    """

    func_evals: int
    n_iter: int
    d: Tree
    t: float
    prev_grad: Tree
    H_diag: float
    num_old: int
    old_stps: Tree
    old_dirs: Tree
    ro: Array
    oldest: int = 0
    r_inverse: Array = 0.0


def lbfgs_rule(
    lr: float,
    max_iter: int,
    max_eval: int | None,
    tolerance_grad: float,
    tolerance_change: float,
    history_size: int,
    line_search_fn: str | None,
) -> base.GradientTransformationExtraArgs:
    """The rule of `LBFGS`. Its update is the sum of the moves of all its iterations."""
    lr = validation.non_negative("lr", lr)
    max_iter = validation.whole("max_iter", max_iter)
    # A limit that nobody asked for keeps PyTorch's numbers: a search may pass it by one call.
    limit = max_iter * 5 // 4 if max_eval is None else validation.whole("max_eval", max_eval)
    spare = int(max_eval is None)
    tolerance_grad = validation.non_negative("tolerance_grad", tolerance_grad)
    tolerance_change = validation.non_negative("tolerance_change", tolerance_change)
    history_size = validation.whole("history_size", history_size, 1, MOST_SECANTS)
    if line_search_fn not in (None, "strong_wolfe"):
        raise ValueError(
            f"line_search_fn must be None or 'strong_wolfe', not {brief(line_search_fn)}"
        )

    def init(params: Tree) -> LBFGSState:
        s, y = (stacked_zeros(params, history_size) for _ in range(2))
        rho = coordinate_zeros(params, (history_size,))
        return LBFGSState(0, 0, init_zeros(params), 0.0, init_zeros(params), 1.0, 0, s, y, rho)

    def update(
        grads: Tree,
        state: LBFGSState,
        params: Tree,
        *,
        value: Scalar = None,
        value_and_grad_fn: Any = None,
        **extra_args: Any,
    ) -> tuple[Tree, LBFGSState]:
        line.require_keywords("LBFGS", value=value, value_and_grad_fn=value_and_grad_fn)
        xp, like = array_namespace(params), state.d
        history = History(state, max_iter)
        origin = _flatten(params) if history.is_flat else None

        def like_a_row(flat: Array) -> Tree:
            return flat if history.is_flat else _unflatten(flat, like)

        def evaluate(move: Array) -> tuple[Scalar, Array]:
            loss, grads = value_and_grad_fn(
                _unflatten(origin + move, params)
                if history.is_flat
                else base.apply_updates(params, _unflatten(move, like))
            )
            return loss, _flatten(tree.cast_like(grads, like))

        def try_step(move: Array, d: Array, step: float) -> line.Trial:
            loss, grad = evaluate(move + (d if step == 1 else step * d))
            loss, slope = _read(loss, grad @ d)
            return line.Trial(step, loss, slope, grad)

        loss, grad = float(value), _flatten(tree.cast_like(grads, like))
        d, t, gamma = _flatten(state.d), state.t, state.H_diag
        prev_grad = _flatten(state.prev_grad)
        move, iterations, evaluations = xp.zeros_like(grad), 0, 1
        s, has_failed = t * d, t > 0 and _read(_largest(d)) == [0]
        while iterations < max_iter:
            y, leaves = grad - prev_grad, like_a_row(grad)
            largest, curvature, yy, along_grad = history.look_at(
                leaves, _largest(grad), s @ y, y @ y, s @ grad
            )
            if largest <= tolerance_grad:  # NaN must not pass for convergence.
                break
            iterations += 1
            if curvature > _LEAST_CURVATURE:
                history.add(like_a_row(s), like_a_row(y), curvature, along_grad)
                gamma = on_numbers("divide", curvature, yy)
            d = -_flatten(history.times(leaves, gamma), copy=False)
            t, has_failed = min(t, lr) if has_failed else lr, False
            if state.n_iter + iterations == 1:
                t *= min(1.0, 1 / float(xp.sum(xp.abs(grad))))
            slope, reach = _read(grad @ d, _largest(d))
            start, prev_grad = line.Trial(0.0, loss, slope, grad), grad
            if start.slope > -tolerance_change:
                break
            if line_search_fn is not None:
                along = partial(try_step, move, d)
                retries = limit + spare - evaluations - 1
                (t, loss, _, grad), tried = strong_wolfe(along, start, t, reach, retries)
                evaluations += len(tried)
                if t == 0 and iterations == 1:  # A later one may only have run out of calls.
                    d, t, reach = xp.zeros_like(d), line.step_to_retry(start, tried), 0.0
            s = d if t == 1 else t * d
            move = move + s
            if line_search_fn is None and iterations < max_iter and evaluations < limit:
                loss, grad = evaluate(move)
                [loss], evaluations = _read(loss), evaluations + 1
            has_stalled = (
                t * reach <= tolerance_change or abs(loss - start.value) < tolerance_change
            )
            if has_stalled or evaluations >= limit:
                break
        return _unflatten(move, like), history.next_state()._replace(
            func_evals=state.func_evals + evaluations,
            n_iter=state.n_iter + iterations,
            d=_unflatten(d, like),
            t=t,
            prev_grad=_unflatten(prev_grad, like),
            H_diag=gamma,
        )

    return base.GradientTransformationExtraArgs(init, update)


def _largest(vector: Array) -> Array:
    xp = array_namespace(vector)
    return xp.max(xp.abs(vector)) if vector.shape[0] else xp.sum(vector)


def _read(*scalars: Scalar) -> list[float]:
    """Return scalars as numbers. Those of CuPy share one wait for their device."""
    if len(scalars) > 1 and all(is_cupy_array(x) and not x.shape for x in scalars):
        return list(map(float, readable(library_of(scalars[0]).stack(scalars))))
    return [float(readable(x)) for x in scalars]


def _flatten(vectors: Tree, copy: bool = True) -> Array:
    """Join the leaves into one real vector, so that an iteration's cost ignores their number."""
    xp = array_namespace(vectors)
    parts = [
        xp.reshape(part, (math.prod(x.shape),))
        for x in tree.leaves(vectors)
        for part in (
            (xp.real(x), xp.imag(x))
            if namespace.is_complex(x)
            else (namespace.at_least_float32(x),)
        )
    ]
    return xp.concat(parts) if copy or len(parts) > 1 else parts[0]


def _unflatten(flat: Array, like: Tree) -> Tree:
    """Undo `_flatten`."""
    xp = array_namespace(flat)
    leaves, structure = pytrees.flatten(like)
    position = 0

    def take(x: Array) -> Array:
        nonlocal position
        begin, position = position, position + math.prod(x.shape)
        part = xp.reshape(flat[begin:position], x.shape)
        return namespace.astype(part, x.dtype)

    return structure.unflatten(
        take(x) + 1j * take(x) if namespace.is_complex(x) else take(x) for x in leaves
    )
