"""Limited-memory BFGS."""

from typing import Any, NamedTuple

from array_api_compat import is_cupy_array, is_jax_array

from optimcore import tree
from optimcore.arrays import joining, validation
from optimcore.arrays.control import call
from optimcore.arrays.cuda import readable
from optimcore.arrays.namespace import Array, Scalar, array_namespace, astype, device_of
from optimcore.transforms import base, numerics, ranges, secants
from optimcore.transforms.combining import chain
from optimcore.transforms.scaling import identity, scale, scale_by_learning_rate
from optimcore.transforms.zoom_linesearch import scale_by_zoom_linesearch
from optimcore.tree import Tree, groups

MOST_SECANTS = 100_000
"""The longest memory. Room for all of it is taken at the start."""

_ZOOM = scale_by_zoom_linesearch(max_linesearch_steps=20, initial_guess_strategy="one")


class ScaleByLBFGSState(NamedTuple):
    """The number of updates, the last point and gradient, and rings of the last `s`, `y`, `rho`."""

    count: Scalar
    params: Tree
    updates: Tree
    diff_params_memory: Tree
    diff_updates_memory: Tree
    weights_memory: Array


class Secant(NamedTuple):
    """A move `s`, the change `y` that it made to the gradient, and `rho = 1 / <s, y>`."""

    s: Tree
    y: Tree
    rho: Scalar


@base.recorded
def scale_by_lbfgs(
    memory_size: int = 10, scale_init_precond: bool = True
) -> base.GradientTransformation:
    """Multiply the gradient by an estimate of the inverse Hessian: `u = H g`.

    ```
    H = gamma * I
    H = (I - rho s y') H (I - rho y s') + rho s s'    for each remembered step, oldest first
    ```

    `s` is the change in the parameters, `y` that in the gradient, and `rho = 1 / <s, y>`. A step
    whose `<s, y>` is not positive is dropped, since `H` could then point uphill. From Liu and
    Nocedal, 1989, "On the limited memory BFGS method for large scale optimization".

    Args:
        memory_size: How many steps to remember. Each takes twice the size of the parameters.
        scale_init_precond: Whether `gamma` is the latest `<s, y> / <y, y>`, which is
            `|s| / |y|` for a dropped step, and `min(1, 1 / |g|)` without a move. Otherwise it is 1.
    """
    memory_size = validation.whole("memory_size", memory_size, 1, MOST_SECANTS)

    def init(params: Tree) -> ScaleByLBFGSState:
        s, y = (numerics.stacked_zeros(params, memory_size) for _ in range(2))
        rho = numerics.coordinate_zeros(params, (memory_size,))
        return ScaleByLBFGSState(
            0, numerics.init_zeros(params), numerics.init_zeros(params), s, y, rho
        )

    def update(
        updates: Tree, state: ScaleByLBFGSState, params: Tree = None
    ) -> tuple[Tree, ScaleByLBFGSState]:
        base.require_params(params, "scale_by_lbfgs")
        vectors = [updates, params, state.params, state.updates]
        rings = [state.diff_params_memory, state.diff_updates_memory]
        if joining.pays(vectors, rings):
            grad, point, *fields = (
                *map(joining.joined, vectors),
                *(joining.joined(x, 1) for x in rings),
            )
            state = ScaleByLBFGSState._make([state.count, *fields, state.weights_memory])
            direction, (count, *fields, rho) = update(grad, state, point)
            direction, *fields = (joining.split(x, updates) for x in (direction, *fields))
            return direction, ScaleByLBFGSState._make([count, *fields, rho])
        xp = array_namespace(updates)
        updates = ranges.bounded(updates, state.updates, summed=True)
        point, grads = tree.cast_like(
            numerics.copied((params, updates)), (state.params, state.updates)
        )
        has_moved = state.count > 0
        s, y = numerics.difference((point, grads), (state.params, state.updates))
        if has_moved is not True:
            s, y = tree.map(lambda x: xp.where(has_moved, x, xp.zeros_like(x)), (s, y))
        curvature = numerics.dot(s, y)
        gamma = 1.0
        if scale_init_precond:
            first = 1 / xp.maximum(xp.sqrt(numerics.dot(grads, grads)), 1.0)
            ss, yy = numerics.dot(s, s), numerics.dot(y, y)
            is_convex = curvature > 0
            gamma = _ratio(xp.where(is_convex, curvature, xp.sqrt(ss) * xp.sqrt(yy)), yy, 1.0)
            gamma = xp.where(xp.logical_or(is_convex, ss > 0), gamma, first)
        memory = Secant(state.diff_params_memory, state.diff_updates_memory, state.weights_memory)
        latest = Secant(s, y, _ratio(1.0, curvature, 0.0))
        given = state.count, gamma, memory, latest, grads
        updates, memory = groups.jointly(_for_all_groups, grads, given)
        return updates, ScaleByLBFGSState(state.count + 1, point, grads, *memory)

    return base.GradientTransformation(init, update)


def _ratio(numerator: Scalar, denominator: Scalar, if_undefined: float) -> Scalar:
    """Divide by a denominator that is positive. A `rho` of 0 leaves a step out of `H`."""
    xp = array_namespace(denominator)
    is_unfit = denominator <= 0
    return xp.where(is_unfit, if_undefined, numerator / xp.where(is_unfit, 1.0, denominator))


def _for_all_groups(given: list[Any]) -> list[tuple[Tree, Secant]]:
    """Make one estimate for the trees of all groups, with the scalars of the first."""
    counts, gammas, memories, latests, grads = zip(*given, strict=True)
    if len(sizes := {memory.rho.shape[0] for memory in memories}) > 1:
        raise ValueError(
            f"all groups share one L-BFGS memory, so give them one memory_size, not {sorted(sizes)}"
        )
    memory, latest = (
        Secant(tuple(x.s for x in each), tuple(x.y for x in each), each[0].rho)
        for each in (memories, latests)
    )
    # The ring buffer's indices depend on the count, so this is a call, not traced.
    updates, (s, y, rho) = call(_remember_and_apply, counts[0], memory, latest, grads, gammas[0])
    return [
        (updates[i], Secant(s[i], y[i], astype(rho, own.rho.dtype)))
        for i, own in enumerate(memories)
    ]


def _remember_and_apply(
    count: Scalar, memory: Secant, latest: Secant, grads: Tree, gamma: Scalar
) -> tuple[Tree, Secant]:
    if joining.pays([grads, *latest[:2]], [memory.s, memory.y]):
        memory = Secant(joining.joined(memory.s, 1), joining.joined(memory.y, 1), memory.rho)
        latest = Secant(joining.joined(latest.s), joining.joined(latest.y), latest.rho)
        flat, (s, y, rho) = _remember_and_apply(count, memory, latest, joining.joined(grads), gamma)
        flat, s, y = (joining.split(x, grads) for x in (flat, s, y))
        return flat, Secant(s, y, rho)
    xp, size = array_namespace(memory.rho), memory.rho.shape[0]
    is_latest = xp.arange(size, device=device_of(memory.rho)) == (count - 1) % size

    def overwritten(ring: Array, new: Array) -> Array:
        chosen = xp.reshape(is_latest, (size,) + (1,) * (ring.ndim - 1))
        return xp.where(chosen, astype(new, ring.dtype), ring)

    s, y, rho = memory = tree.map(overwritten, memory, latest)
    if not tree.leaves(grads):
        return grads, memory
    oldest = count % size
    # The rest of a long memory would only cost time, but JAX compiles for each new shape.
    if type(count) is int and count < size and not is_jax_array(rho):
        oldest, (s, y, rho) = 0, tree.map(lambda ring: ring[: max(count, 1), ...], memory)
    along_s = astype(secants.project([s], grads), rho.dtype)
    if is_cupy_array(rho):  # One read spares the small matrices their many launches.
        (along_s, rho), oldest = readable(xp.stack([along_s, rho])), readable(oldest)
    r_inverse = secants.inverse_of_r(s, y, rho, oldest)
    return secants.times_inverse_hessian(grads, along_s, [s], [y], rho, r_inverse, gamma), memory


@base.recorded
def lbfgs(
    learning_rate: base.ScalarOrSchedule | None = None,
    memory_size: int = 10,
    scale_init_precond: bool = True,
    linesearch: base.GradientTransformation | None = _ZOOM,
) -> base.GradientTransformationExtraArgs:
    """L-BFGS: `u = -t * learning_rate * scale_by_lbfgs(g)`, where a line search finds `t`.

    It is for losses without noise. With a line search, `update` takes the keywords `value`, `grad`
    and `value_and_grad_fn`, which `Optimizer.step(closure)` supplies. From Liu and Nocedal, 1989,
    "On the limited memory BFGS method for large scale optimization". Arguments not listed below are
    those of `scale_by_lbfgs`.

    Args:
        learning_rate: A number or a schedule. `None` stands for 1.
        linesearch: By default `scale_by_zoom_linesearch`, with 20 trials from a step of 1. With
            `None`, `t` is 1.
    """
    return chain(
        scale_by_lbfgs(memory_size, scale_init_precond),
        scale(-1.0) if learning_rate is None else scale_by_learning_rate(learning_rate),
        identity() if linesearch is None else linesearch,
    )
