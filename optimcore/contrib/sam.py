"""Sharpness-aware minimization: descend by the gradient of a nearby, worse point."""

from typing import Any, NamedTuple

from optimcore import tree
from optimcore.arrays import control, namespace, validation
from optimcore.arrays.namespace import Array, Scalar, array_namespace
from optimcore.arrays.wording import brief
from optimcore.transforms import base, combining, missing, numerics
from optimcore.tree import Tree
from optimcore.tree.averages import as_float
from optimcore.tree.norms import wide_norm

NormalizeState = base.EmptyState


class SAMState(NamedTuple):
    """The place in the cycle, the states of both optimizers, and where the cycle began."""

    steps_since_sync: Scalar
    opt_state: Any
    adv_state: Any
    cache: Tree


@base.recorded
def normalize() -> base.GradientTransformation:
    """Scale all updates together to length 1: `u = g / global_norm(g)`. Zeros stay zeros."""

    def update(updates: Tree, params: Tree) -> Tree:
        norm = wide_norm(updates)
        norm = array_namespace(updates).where(norm == 0, 1.0, norm)

        def divided(g: Array) -> Array:
            return g / (norm if namespace.is_number(g) else namespace.astype(norm, g.dtype))

        return tree.map(divided, tree.map(as_float, updates))

    return base.without_state(update)


@base.recorded
def sam(
    optimizer: base.GradientTransformation,
    adv_optimizer: base.GradientTransformation,
    sync_period: int = 2,
    reset_state: bool = True,
    opaque_mode: bool = False,
    batch_axis_name: str | None = None,
) -> base.GradientTransformationExtraArgs:
    """Climb for a few steps, then descend from where the climb began, by the gradient at its end.

    ```
    q = p
    repeat sync_period - 1 times:  q = q - adv_optimizer(grad(q))
    p = p + optimizer(grad(q))
    ```

    The paper's method has `adv_optimizer=chain(normalize(), sgd(rho))`. Each line above is one call
    of `update`, so evaluate the model only when the state's `steps_since_sync` is 0.

    From Foret et al., 2021, "Sharpness-aware minimization for efficiently improving
    generalization".

    Args:
        optimizer: Descends.
        adv_optimizer: An ordinary optimizer, whose steps are reversed.
        sync_period: The number of gradients in a cycle.
        reset_state: Whether `adv_optimizer` starts afresh in each cycle.
        opaque_mode: Whether one call runs a whole cycle. `update` then needs the keyword `grad_fn`:
            `grad_fn(q, i)` returns the gradient at `q`, after climb number `i`, from 0.
        batch_axis_name: Must be `None`. To average over devices, do so in `grad_fn`.
    """
    outer = combining.wrapped("optimizer", optimizer)
    adversary = combining.wrapped("adv_optimizer", adv_optimizer)
    sync_period = validation.whole("sync_period", sync_period, minimum=1)
    if batch_axis_name is not None:
        raise ValueError(
            f"batch_axis_name must be None, not {brief(batch_axis_name)}: only JAX has named axes; "
            "average the gradients in grad_fn"
        )

    def init(params: Tree) -> SAMState:
        cache = None if opaque_mode else numerics.copied(params)
        return SAMState(0, outer.init(params), adversary.init(params), cache)

    def climb(grads: Tree, adv_state: Any, params: Tree, **extra_args: Any) -> tuple[Tree, Any]:
        step, adv_state = adversary.update(grads, adv_state, params, **extra_args)
        return numerics.scaled(-1.0, step), adv_state

    def descend(grads: Tree, state: SAMState, start: Tree, **extra_args: Any) -> tuple[Tree, Any]:
        step, opt_state = outer.update(grads, state.opt_state, start, **extra_args)
        adv_state = adversary.init(start) if reset_state else state.adv_state
        return step, SAMState(0, opt_state, adv_state, state.cache)

    def one_step(
        updates: Tree, state: SAMState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, SAMState]:
        base.require_params(params, "sam")
        place = state.steps_since_sync
        start = control.cond(place == 0, lambda: numerics.copied(params), lambda: state.cache)
        state = state._replace(cache=start)
        if gaps := missing.gaps():
            # A parameter that has climbed must come back, and one that has not may yet descend.
            missing.still_owed(params, numerics.difference(params, start))
            gaps.kept.update({id(leaf): leaf for leaf in tree.leaves(start)})

        def go_on() -> tuple[Tree, SAMState]:
            step, adv_state = climb(updates, state.adv_state, params, **extra_args)
            return step, state._replace(steps_since_sync=place + 1, adv_state=adv_state)

        def finish() -> tuple[Tree, SAMState]:
            step, new_state = descend(updates, state, start, **extra_args)
            return base.apply_updates(numerics.difference(start, params), step), new_state

        return control.cond(place >= sync_period - 1, finish, go_on)

    def whole_cycle(
        updates: Tree, state: SAMState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, SAMState]:
        base.require_params(params, "sam")
        grad_fn = extra_args.get("grad_fn")
        if grad_fn is None:
            raise ValueError(
                "sam with opaque_mode needs grad_fn: call update(grads, state, params, grad_fn=f), "
                "where f(params, i) returns the gradient"
            )
        point, adv_state = params, state.adv_state
        for index in range(sync_period - 1):
            step, adv_state = climb(updates, adv_state, point, **extra_args)
            point = base.apply_updates(point, step)
            updates = grad_fn(point, index)
        return descend(updates, state._replace(adv_state=adv_state), params, **extra_args)

    return base.GradientTransformationExtraArgs(init, whole_cycle if opaque_mode else one_step)
