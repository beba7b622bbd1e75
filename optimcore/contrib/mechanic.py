"""Mechanic: a learned factor on all the steps of another optimizer."""

from typing import Any, NamedTuple

from optimcore import tree
from optimcore.arrays import control, validation
from optimcore.arrays.autodiff import norm_from
from optimcore.arrays.namespace import Array, Scalar, array_namespace, at_least_float32, device_of
from optimcore.transforms import base, combining, numerics, ranges
from optimcore.tree import Tree

MOST_TUNERS = 1_000


class MechanicState(NamedTuple):
    """The inner state, the count, each tuner's reward, bound, variance and scale, and the start."""

    base_optimizer_state: Any
    count: Scalar
    r: Array
    m: Array
    v: Array
    s: Array
    x0: Tree


@base.recorded
def mechanize(
    base_optimizer: base.GradientTransformation,
    weight_decay: float = 1e-2,
    eps: float = 1e-8,
    s_init: float = 1e-6,
    num_betas: int = 6,
) -> base.GradientTransformationExtraArgs:
    """Tune the learning rate of an optimizer as it runs.

    With `D` the sum of that optimizer's steps, the parameters are `p0 + sum(s) * D`. Each entry of
    `s` has a tuner of its own, whose decay `b` is 0.9, 0.99, and so on:

    ```
    h = -dot(D, g + weight_decay * sum(s) * norm(g) / norm(p) * p)
    r = b * r + clip(h, m) * s
    m = max(b * m, |h| + eps)
    v = b**2 * v + h**2
    s = (s_init * m / num_betas + max(r, 0)) / (sqrt(v) + eps)
    ```

    From Cutkosky et al., 2023, "Mechanic: a learning rate tuner".

    Args:
        base_optimizer: A whole optimizer, usually with a rate of 1 or a schedule that peaks at 1.
        weight_decay: How much the tuners favour small parameters.
        eps: Added to the denominators.
        s_init: The first scale, which should be too small.
        num_betas: The number of tuners.
    """
    inner = combining.wrapped("base_optimizer", base_optimizer)
    weight_decay = validation.non_negative("weight_decay", weight_decay)
    eps = validation.non_negative("eps", eps)
    s_init = validation.positive("s_init", s_init)
    num_betas = validation.whole("num_betas", num_betas, 1, MOST_TUNERS)
    decays = [1 - 0.1**power for power in range(1, num_betas + 1)]

    def init(params: Tree) -> MechanicState:
        r, m, v, s = (
            numerics.init_scalar(params, x, (num_betas,)) for x in (0.0, 0.0, 0.0, s_init)
        )
        return MechanicState(inner.init(params), 0, r, m, v, s, numerics.copied(params))

    def update(
        updates: Tree, state: MechanicState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, MechanicState]:
        base.require_params(params, "mechanize")
        xp = array_namespace(state.s)
        step, base_state = inner.update(updates, state.base_optimizer_state, params, **extra_args)
        x0 = control.cond(state.count == 0, lambda: numerics.copied(params), lambda: state.x0)

        # The sum of the steps is not stored: the parameters and the last scale give it back.
        scale, moved = xp.sum(state.s), numerics.difference(params, x0)
        steps = numerics.scaled(1 / (scale + eps), moved)
        g, p, d = (ranges.bounded(x, x0, summed=True) for x in (updates, params, steps))
        grad_norm, param_norm = (norm_from(tree.norm(x, squared=True)) for x in (g, p))
        decay = weight_decay * scale * numerics.ratio(grad_norm, param_norm + eps)
        h = -(numerics.pairwise_dot(d, g) + decay * numerics.pairwise_dot(d, p))

        h = ranges.bounded(h, state.v)
        b = xp.asarray(decays, dtype=state.s.dtype, device=device_of(state.s))
        r = b * state.r + xp.minimum(xp.maximum(h, -state.m), state.m) * state.s
        m = xp.maximum(b * state.m, abs(h) + ranges.nonzero_root(eps, state.v))
        v = ranges.capped(b * b * state.v + h * h, state.v)
        s = (s_init / num_betas * m + xp.maximum(r, 0.0)) / (
            xp.sqrt(v) + ranges.nonzero_root(eps, v)
        )

        steps = tree.map(lambda total, latest: total + at_least_float32(latest), steps, step)
        r, m, v, s = tree.cast_like((r, m, v, s), (state.r, state.m, state.v, state.s))
        updates = numerics.difference(numerics.scaled(xp.sum(s), steps), moved)
        return updates, MechanicState(base_state, state.count + 1, r, m, v, s, x0)

    return base.GradientTransformationExtraArgs(init, update)
