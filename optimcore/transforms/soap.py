"""SOAP: Adam in the eigenbases of Shampoo's factors."""

from functools import partial
from typing import Any, NamedTuple

from optimcore import tree
from optimcore.arrays import control, pytrees, validation
from optimcore.arrays.namespace import Array, Scalar, array_namespace
from optimcore.transforms import base, eigenbases, masking, numerics, ranges, scaling
from optimcore.transforms.complex import require_real
from optimcore.transforms.weight_decay import add_decayed_weights
from optimcore.tree import Tree
from optimcore.tree.differences import flatten_up_to

# A new basis can put momentum where the second moment is all but 0. Adam's own steps are about 1.
_LARGEST_STEP = 10.0
_FACTOR, _BASIS = "factor_{}", "basis_{}"


class SOAPState(NamedTuple):
    """The number of updates, Adam's rotated moments, and two matrices for each rotated axis."""

    count: Scalar
    mu: Tree
    nu: Tree
    factors: Tree
    bases: Tree


@base.recorded
def scale_by_soap(
    b1: float = 0.95,
    b2: float = 0.95,
    shampoo_beta: float | None = None,
    eps: float = 1e-8,
    precondition_frequency: int = 10,
    max_precond_dim: int = 10000,
) -> base.GradientTransformation:
    """Run Adam in the eigenbases `P` and `Q` of the moving averages of `g g'` and `g' g`.

    ```
    m = b1 * m + (1 - b1) * P' g Q
    v = b2 * v + (1 - b2) * (P' g Q)**2
    u = sqrt(1 - b2**t) / (1 - b1**t) * P (m / (sqrt(v) + eps)) Q'
    ```

    The first update is zero: it only finds the bases, and `t` counts those after it. An array with
    more axes has a basis for each. Vectors and scalars have none, and so get Adam. Parameters must
    be real. From Vyas et al., 2024, "SOAP: improving and stabilizing Shampoo using Adam".

    Args:
        b1: The decay of `m`.
        b2: The decay of `v`.
        shampoo_beta: The decay of the averages of `g g'` and `g' g`. By default it is `b2`.
        eps: Added to the root.
        precondition_frequency: The number of steps from one power iteration on the bases to the
            next.
        max_precond_dim: A longer axis is not rotated. One of length `n` keeps `2 * n**2` numbers.
    """
    b1, b2 = validation.decay_rate("b1", b1), validation.decay_rate("b2", b2)
    decay = b2 if shampoo_beta is None else validation.decay_rate("shampoo_beta", shampoo_beta)
    eps = validation.non_negative("eps", eps)
    period = validation.whole("precondition_frequency", precondition_frequency, minimum=1)
    longest = validation.whole("max_precond_dim", max_precond_dim, minimum=1)

    def axes_of(x: Array) -> tuple[int, ...]:
        shape = numerics.shape_of(x)
        if len(shape) < 2 or 0 in shape:
            return ()
        return tuple(axis for axis, length in enumerate(shape) if 1 < length <= longest)

    def first_factors(x: Array) -> dict[str, Array]:
        return {
            _FACTOR.format(i): numerics.init_statistic(x, (x.shape[i],) * 2) for i in axes_of(x)
        }

    def first_bases(x: Array) -> dict[str, Array]:
        return {_BASIS.format(i): eigenbases.identity(x, i) for i in axes_of(x)}

    def init(params: Tree) -> SOAPState:
        require_real(params, "SOAP")
        mu, nu = numerics.init_moment(params), numerics.init_magnitude(params)
        return SOAPState(0, mu, nu, tree.map(first_factors, params), tree.map(first_bases, params))

    def update_one(g: Array, state: SOAPState) -> tuple[Array, SOAPState]:
        count, axes, xp = state.count, axes_of(g), array_namespace(state.count)
        g = tree.cast_like(ranges.bounded(g, state.nu, summed=bool(axes)), state.nu)
        seen = numerics.times(_has_begun(count), _rotated(g, axes, state.bases))
        mu = numerics.moving_average(state.mu, seen, b1)
        nu = numerics.moving_mean_square(state.nu, seen, b2)
        t = xp.maximum(count, 1)
        ratio = numerics.divide_by_root(mu, nu, eps, 0.0)
        correction = xp.sqrt(1 - b2**t) / (1 - b1**t)
        direction = numerics.times(correction, _rotated(ratio, axes, state.bases, back=True))
        if not axes:
            return direction, state._replace(mu=mu, nu=nu)
        latest = {
            _FACTOR.format(i): control.call(eigenbases.covariance, g, i, g.ndim) for i in axes
        }
        factors = numerics.moving_average(state.factors, latest, decay)
        new = state._replace(mu=mu, nu=nu, factors=factors)
        # The refresh averages the factors for itself, or each step would store a copy for it.
        terms = [(state.factors[key], latest[key], decay) for key in map(_FACTOR.format, axes)]
        start = partial(_started, new, axes, g)
        refresh = partial(_refreshed, new, axes, terms, correction)
        return direction, control.cond(
            count % period == 0, lambda: control.cond(count == 0, start, refresh), lambda: new
        )

    def update(updates: Tree, state: SOAPState, params: Tree = None) -> tuple[Tree, SOAPState]:
        require_real(updates, "SOAP")
        grads, structure = pytrees.flatten(updates)
        slots = [flatten_up_to(structure, slot) for slot in state[1:]]
        results = [
            update_one(g, SOAPState(state.count, *own))
            for g, *own in zip(grads, *slots, strict=True)
        ]
        slots = [structure.unflatten([own[i] for _, own in results]) for i in range(1, len(state))]
        return structure.unflatten([u for u, _ in results]), SOAPState(state.count + 1, *slots)

    return base.GradientTransformation(init, update)


def _has_begun(count: Scalar) -> Scalar:
    return array_namespace(count).where(count > 0, 1.0, 0.0)


def _rotated(x: Array, axes: tuple[int, ...], bases: Tree, back: bool = False) -> Array:
    matrices = [bases[_BASIS.format(axis)] for axis in axes]
    return control.call(eigenbases.rotated, x, axes, back, *matrices) if axes else x


def _started(state: SOAPState, axes: tuple[int, ...], g: Array) -> SOAPState:
    bases = {_BASIS.format(i): control.call(eigenbases.eigenbasis, g, i, g.ndim) for i in axes}
    return state._replace(bases=bases)


@control.takes_stacks
def _iterated(basis: Array, factor: Array, latest: Array, decay: Scalar) -> tuple[Array, Array]:
    return eigenbases.iterated(numerics.moving_average(factor, latest, decay), basis)


def _refreshed(
    state: SOAPState, axes: tuple[int, ...], terms: list[Any], correction: Scalar
) -> SOAPState:
    """Improve the bases. `m` keeps its direction, and `v` goes with the vectors."""
    bases, orders = {}, []
    for key, own in zip(map(_BASIS.format, axes), terms, strict=True):
        bases[key], order = control.call(_iterated, state.bases[key], *own)
        orders.append(order)
    mu = _rotated(_rotated(state.mu, axes, state.bases, back=True), axes, bases)
    nu = control.call(eigenbases.reordered, state.nu, axes, *orders)
    xp = array_namespace(nu)
    limit = numerics.times(_LARGEST_STEP / correction, xp.sqrt(nu))
    return state._replace(mu=xp.minimum(limit, xp.maximum(-limit, mu)), nu=nu, bases=bases)


@base.recorded
def soap(
    learning_rate: base.ScalarOrSchedule,
    b1: float = 0.95,
    b2: float = 0.95,
    shampoo_beta: float | None = None,
    eps: float = 1e-8,
    weight_decay: base.ScalarOrSchedule = 0.01,
    precondition_frequency: int = 10,
    max_precond_dim: int = 10000,
    mask: masking.MaskOrFn = None,
) -> base.GradientTransformationExtraArgs:
    """SOAP: `p -= learning_rate * scale_by_soap(g)`, then `p -= learning_rate * weight_decay * p`.

    The first step moves nothing. From Vyas et al., 2024, "SOAP: improving and stabilizing Shampoo
    using Adam". The rate may be a schedule. The other arguments are those of `scale_by_soap` and
    `add_decayed_weights`.
    """
    links = (
        scale_by_soap(b1, b2, shampoo_beta, eps, precondition_frequency, max_precond_dim),
        add_decayed_weights(weight_decay, mask),
        scaling.scale_by_learning_rate(learning_rate),
    )
    precondition, decay, descend = links

    def init(params: Tree) -> tuple[Any, ...]:
        return tuple(link.init(params) for link in links)

    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, tuple[Any, ...]]:
        base.require_params(params, "weight decay")
        direction, own = precondition.update(updates, state[0])
        # The authors decay the weights that the step has moved.
        moved = numerics.add_scaled(params, 1.0, descend.update(direction, state[2])[0])
        moved = numerics.scaled(_has_begun(state[0].count), moved)
        direction, decay_state = decay.update(direction, state[1], moved)
        updates, rate_state = descend.update(direction, state[2])
        return updates, (own, decay_state, rate_state)

    return base.with_extra_args_support(base.GradientTransformation(init, update))
