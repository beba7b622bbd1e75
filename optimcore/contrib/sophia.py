"""Sophia: momentum over an estimate of the Hessian's diagonal, clipped."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from optimcore import tree
from optimcore.arrays import validation
from optimcore.arrays.control import cond
from optimcore.arrays.namespace import Scalar, array_namespace, at_least_float32
from optimcore.arrays.randomness import Key, check_key, draw_like
from optimcore.transforms import base, clipping, combining, masking, numerics, ranges, scaling
from optimcore.transforms.complex import require_real
from optimcore.transforms.weight_decay import add_decayed_weights
from optimcore.tree import Tree


class HutchinsonState(NamedTuple):
    """The key, and the number of draws so far."""

    key: Scalar
    count: Scalar


class SophiaState(NamedTuple):
    """The count, the averages of the gradient and of the diagonal, and the estimator's state."""

    count: Scalar
    mu: Tree
    nu: Tree
    hessian_fn_state: Any


@base.recorded
def hutchinson_estimator_diag_hessian(
    random_seed: Key = None,
) -> base.GradientTransformationExtraArgs:
    """Replace the updates by an unbiased estimate of the Hessian's diagonal: `u = z * (H @ z)`.

    `z` holds random signs. `update` needs the keyword `hvp_fn`: `hvp_fn(params, z)` returns
    `H @ z`, a tree like the parameters.

    From Hutchinson, 1989, "A stochastic estimator of the trace of the influence matrix for
    Laplacian smoothing splines".

    Args:
        random_seed: The key of the signs. By default 0.
    """
    key = 0 if random_seed is None else check_key("random_seed", random_seed)

    def update(
        updates: Tree,
        state: HutchinsonState,
        params: Tree = None,
        hvp_fn: Callable[[Tree, Tree], Tree] | None = None,
        **extra_args: Any,
    ) -> tuple[Tree, HutchinsonState]:
        base.require_params(params, "Hutchinson's estimator")
        if hvp_fn is None:
            raise ValueError(
                "Hutchinson's estimator needs hvp_fn, as optimcore does not differentiate: call "
                "update(grads, state, params, hvp_fn=f), where f(params, vector) returns the "
                "Hessian times the vector"
            )
        signs = tree.cast_like(draw_like(params, state.key, state.count, "rademacher"), params)
        estimate = tree.map(lambda z, h: z * at_least_float32(h), signs, hvp_fn(params, signs))
        return estimate, HutchinsonState(state.key, state.count + 1)

    return base.GradientTransformationExtraArgs(lambda params: HutchinsonState(key, 0), update)


_HUTCHINSON = hutchinson_estimator_diag_hessian()


@base.recorded
def sophia(
    learning_rate: base.ScalarOrSchedule,
    b1: float = 0.965,
    b2: float = 0.99,
    eps: float = 1e-8,
    weight_decay: float = 1e-4,
    weight_decay_mask: masking.MaskOrFn = None,
    gamma: float = 0.01,
    clip_threshold: float | None = 1.0,
    update_interval: int = 10,
    hessian_diagonal_fn: base.GradientTransformation = _HUTCHINSON,
    mu_dtype: Any = None,
    verbose: bool = False,
    print_win_rate_every_n_steps: int = 0,
) -> base.GradientTransformationExtraArgs:
    """Sophia: a clipped Newton step for each coordinate.

    ```
    m = b1 * m + (1 - b1) * g
    d = clip(m / (1 - b1**t) / max(gamma * h, eps), clip_threshold)
    u = -learning_rate * (d + weight_decay * p)
    h = b2 * h + (1 - b2) * hessian_diagonal_fn(g)    # Once in update_interval steps.
    ```

    The keywords of `update` reach the estimator; the default one needs `hvp_fn`.

    From Liu et al., 2023, "Sophia: a scalable stochastic second-order optimizer for language model
    pre-training".

    Args:
        learning_rate: A number or a schedule.
        b1: The decay of `m`.
        b2: The decay of `h`.
        eps: The least denominator.
        weight_decay: The decoupled decay.
        weight_decay_mask: Which parameters decay, as for `masked`.
        gamma: The factor on `h`. The smaller, the more coordinates are clipped.
        clip_threshold: The limit on `d`, if any.
        update_interval: The number of steps between estimates. The first step makes one.
        hessian_diagonal_fn: A transformation whose result estimates the Hessian's diagonal.
        mu_dtype: The dtype of `m`.
        verbose: Whether to print the win rate, the share of coordinates that were not clipped.
            The rule then runs neither fused nor under `jax.jit`.
        print_win_rate_every_n_steps: How often. With 0, at every step.
    """
    b1 = validation.decay_rate("b1", b1)
    b2 = validation.decay_rate("b2", b2)
    eps = validation.non_negative("eps", eps)
    gamma = validation.non_negative("gamma", gamma)
    if clip_threshold is not None:
        clip_threshold = validation.positive("clip_threshold", clip_threshold)
    update_interval = validation.whole("update_interval", update_interval, minimum=1)
    estimator = combining.wrapped("hessian_diagonal_fn", hessian_diagonal_fn)
    print_interval = validation.whole("print_win_rate_every_n_steps", print_win_rate_every_n_steps)

    def init(params: Tree) -> SophiaState:
        require_real(params, "Sophia")
        mu, nu = numerics.init_moment(params, mu_dtype), numerics.init_moment(params)
        return SophiaState(0, mu, nu, estimator.init(params))

    def update(
        updates: Tree, state: SophiaState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, SophiaState]:
        base.require_params(params, "Sophia")
        xp = array_namespace(updates)
        count = state.count + 1
        mu = numerics.moving_average(state.mu, updates, b1)
        curvature = tree.map(
            lambda h: xp.maximum(numerics.times(gamma, h), ranges.nonzero_root(eps, h)), state.nu
        )
        direction = tree.map(lambda m, h: m / h, numerics.bias_correction(mu, b1, count), curvature)
        if clip_threshold is not None:
            if verbose and count % max(print_interval, 1) == 0:
                print(f"Sophia's win rate: {_share_within(direction, clip_threshold):.4f}")
            direction, _ = clipping.clip(clip_threshold).update(direction, base.EmptyState())

        def estimate() -> tuple[Tree, Any]:
            diagonal, own = estimator.update(updates, state.hessian_fn_state, params, **extra_args)
            return tree.cast_like(numerics.moving_average(state.nu, diagonal, b2), state.nu), own

        is_due = state.count % update_interval == 0
        nu, own = cond(is_due, estimate, lambda: (state.nu, state.hessian_fn_state))
        return direction, SophiaState(count, tree.cast_like(mu, state.mu), nu, own)

    return combining.chain(
        base.GradientTransformationExtraArgs(init, update),
        add_decayed_weights(weight_decay, weight_decay_mask),
        scaling.scale_by_learning_rate(learning_rate),
    )


def _share_within(direction: Tree, limit: Scalar) -> float:
    xp = array_namespace(direction)
    within = [xp.asarray(abs(d) < limit) for d in tree.leaves(direction)]
    total = sum(math.prod(flags.shape) for flags in within)
    return float(sum(int(xp.count_nonzero(flags)) for flags in within) / max(total, 1))
