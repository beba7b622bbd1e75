"""Schedule-free AdamW, and its switch between the weights to train and those to evaluate."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from optimcore.arrays import validation
from optimcore.arrays.interrupts import uninterrupted
from optimcore.arrays.memory import place_of
from optimcore.arrays.namespace import (
    Array,
    Scalar,
    array_namespace,
    astype,
    at_least_float32,
    is_array,
)
from optimcore.optimizers import averaging
from optimcore.optimizers.classes.base import PerParameterOptimizer
from optimcore.optimizers.classes.links import descend
from optimcore.optimizers.keywords import ClassKeywords, Unpack
from optimcore.optimizers.locking import synchronized
from optimcore.optimizers.options import Options
from optimcore.optimizers.state import snapshot
from optimcore.optimizers.state.flat import own_copy
from optimcore.optimizers.state.restart import equal
from optimcore.optimizers.step import precision
from optimcore.params import checks
from optimcore.transforms import interpolation, numerics
from optimcore.transforms.base import GradientTransformation, ScalarOrSchedule
from optimcore.transforms.rmsprop import scale_by_rms
from optimcore.tree import Tree

_EVAL = "in eval mode, where the parameters hold the average; call optimizer.train() first"

_TRAINED = "trained"
"""The key under which a `state_dict` of eval mode has a parameter's weights for training."""


class AdamWScheduleFreeState(NamedTuple):
    """The last `b1`, the top rate, the average's total weight, `z - p`, and the count and `v`."""

    beta1: Scalar
    lr_max: Scalar
    weight_sum: Scalar
    offset: Tree
    inner: Any


def average_of(weights: Array, own: Mapping[str, Any]) -> Array:
    """Return one parameter's average, in its dtype, given its state by key."""
    if not own.get("step"):
        return weights
    master = precision.master(weights, own.get("residual"))
    return astype(interpolation.average(master, own["offset"], own["beta1"]), weights.dtype)


class AdamWScheduleFree(PerParameterOptimizer):
    """AdamW with an average of the iterates in place of momentum and of a decaying rate.

    ```
    rate = lr * min(1, t / warmup_steps)
    z = z - rate * (g / (sqrt(v / (1 - b2**t)) + eps) + weight_decay * p)
    w = t**r * (the largest rate so far)**weight_lr_power
    x = x + w / sum(w) * (z - x)
    p = b1 * x + (1 - b1) * z
    ```

    Gradients are taken at `p`, but `x` is the model to evaluate and to keep: `eval()` and
    `averaged()` put it in place. A new optimizer is in train mode. `average_decay` is refused.

    From Defazio et al., 2024, "The road less scheduled".

    Args:
        betas: `b1`, which must be above 0, and the decay of `v`, the moving average of `g**2`.
        eps: Added to the denominator.
        weight_decay: The share of `p` that a step removes from `z`, for each unit of the rate.
        warmup_steps: The length of a linear warm-up.
        r: The higher, the more the late steps count in the average.
        weight_lr_power: The higher, the less the steps of the warm-up count in it.
    """

    state_keys = {"count": "step", "nu": "exp_avg_sq"}
    _trained: dict[int, Array] | None = None
    """In eval mode, what the average has replaced, by position."""

    def __init__(
        self,
        params: Any,
        lr: ScalarOrSchedule = 0.0025,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: ScalarOrSchedule = 1e-8,
        weight_decay: ScalarOrSchedule = 0,
        warmup_steps: int = 0,
        r: ScalarOrSchedule = 0.0,
        weight_lr_power: ScalarOrSchedule = 2.0,
        *,
        maximize: bool = False,
        **options: Unpack[ClassKeywords],
    ) -> None:
        super().__init__(locals())

    @staticmethod
    def rule(
        lr: float,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
        warmup_steps: int,
        r: float,
        weight_lr_power: float,
        maximize: bool,
    ) -> GradientTransformation:
        lr = validation.non_negative("lr", lr)
        b1, b2 = validation.decay_rates("betas", betas)
        b1 = validation.positive("betas[0]", b1)
        warmup_steps = validation.whole("warmup_steps", warmup_steps)
        r = validation.real("r", r)
        weight_lr_power = validation.non_negative("weight_lr_power", weight_lr_power)

        direction = descend(
            scale_by_rms(b2, eps, eps_in_sqrt=False, bias_correction=True),
            lr=1.0,
            weight_decay=weight_decay,
            maximize=maximize,
            decoupled=True,
        )

        def init(param: Array) -> AdamWScheduleFreeState:
            offset = numerics.init_zeros(param)
            return AdamWScheduleFreeState(1.0, 0.0, 0.0, offset, direction.init(param))

        def update(
            grad: Array, state: AdamWScheduleFreeState, param: Array = None
        ) -> tuple[Array, AdamWScheduleFreeState]:
            xp = array_namespace(grad)
            unit_step, inner = direction.update(grad, state.inner, param)
            t = 1.0 * inner[2].count  # That link is `scale_by_rms`.
            rate = lr * xp.minimum(t / warmup_steps, 1.0) if warmup_steps else lr
            lr_max = xp.maximum(state.lr_max, rate)
            weight = t**r * lr_max**weight_lr_power
            weight_sum = state.weight_sum + weight
            step, share = numerics.scaled(rate, unit_step), numerics.ratio(weight, weight_sum)
            move = interpolation.updates(step, state.offset, share, state.beta1, b1)
            offset = state.offset + (step - move)
            return move, AdamWScheduleFreeState(b1, lr_max, weight_sum, offset, inner)

        return GradientTransformation(init, update)

    @synchronized
    def eval(self) -> None:
        """Put the average in place of the parameters. Until `train()`, a step is an error.

        With `shard`, every rank must call it.
        """
        if self._trained is not None:
            return
        self._refuse_while_busy("eval")
        arrays = checks.checked_parameters(self._stepper.parameters)
        average = self._stepper.of_own_state(average_of, arrays)
        moved = {i: x for i, x in enumerate(average) if x is not arrays[i]}
        self._switch(moved, {i: own_copy(arrays[i]) for i in moved})

    @synchronized
    def train(self) -> None:
        """Put back the weights that `eval()` replaced, bit for bit.

        Weights that were loaded or edited since are taken as the new average. With `shard`, every
        rank must call it.
        """
        if self._trained is not None:
            self._switch({i: _for_training(*arrays) for i, *arrays in self._held()}, None)

    def averaged(self) -> contextlib.AbstractContextManager[None]:
        """Be in eval mode for the length of a `with` block, and then in the mode of before."""
        return averaging.Averaged(self, self._prepare_eval)

    def _prepare_eval(self) -> averaging.Swaps:
        return self.eval, self.train if self._trained is None else self.eval

    @contextlib.contextmanager
    def _training_weights(self) -> Iterator[None]:
        if self._trained is None:
            yield
            return
        try:
            self.train()
            yield
        finally:
            self.eval()

    def _switch(self, weights: dict[int, Array], trained: dict[int, Array] | None) -> None:
        with uninterrupted():
            averaging.write(self, weights, None if trained is None else _EVAL)
            self._trained = trained

    def _held(self) -> Iterator[tuple[int, Array, Array, Array]]:
        """Yield each position, with its weights for training, their average, and those of now."""
        self._stepper.current_state()
        arrays = checks.checked_parameters(self._stepper.parameters)
        # The model may have gone to another device or dtype since.
        held = {i: _like(x, arrays[i]) for i, x in (self._trained or {}).items()}
        trained = [held.get(i, x) for i, x in enumerate(arrays)]
        average = self._stepper.of_own_state(average_of, trained)
        return ((i, trained[i], average[i], arrays[i]) for i in held)

    @synchronized
    def state_dict(self) -> dict[str, Any]:
        """As `Optimizer.state_dict`. In eval mode it also holds the weights for training.

        So it resumes exactly beside a model that was saved in the same mode.
        """
        saved, names = super().state_dict(), self._stepper.parameters.names
        for position, weights in (self._trained or {}).items():
            saved["state"][names[position]][_TRAINED] = own_copy(weights)
        return saved

    @synchronized
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """As `Optimizer.load_state_dict`. The optimizer takes the mode that it was saved in."""
        state_dict, trained = self._without_trained(state_dict)
        # Weights that the caller has loaded already are the ones to train.
        held = self._held() if self._trained is not None else ()
        restored = {i: weights for i, weights, average, now in held if equal(now, average)}
        with uninterrupted():
            busy, self._busy = self._busy, self._busy if self._trained is None else None
            try:
                super().load_state_dict(state_dict)
            finally:
                self._busy = busy
            self._switch(restored, trained or None)
            if trained:
                shown = {i: x for i, weights, x, now in self._held() if equal(now, weights)}
                self._switch(shown, trained)

    def _without_trained(self, saved: Any) -> tuple[Any, dict[int, Array]]:
        """Take out what eval mode has added. Whatever else is amiss is left for the load."""
        entries = saved.get("state") if isinstance(saved, Mapping) else None
        if not isinstance(entries, Mapping):
            return saved, {}
        parameters, entries, trained = self._stepper.parameters, dict(entries), {}
        for i, array in enumerate(checks.checked_parameters(parameters)):
            own = entries.get(name := parameters.names[i])
            if array is not None and isinstance(own, Mapping) and _TRAINED in own:
                entries[name] = own = dict(own)
                weights = own.pop(_TRAINED)
                if not is_array(weights) or tuple(weights.shape) != tuple(array.shape):
                    snapshot.refuse([f"{_TRAINED!r} of {name!r} must have that parameter's shape"])
                trained[i] = own_copy(weights, like=array)
        return {**saved, "state": entries}, trained

    def _read_record(self) -> None:
        super()._read_record()
        if self._trained is not None:
            self._busy = _EVAL

    def _checked_options(self, rule: Any, options: Mapping[str, Any]) -> Options:
        return _without_second_average(super()._checked_options(rule, options))

    def _set_options(self, options: Options, assigned: str) -> None:
        super()._set_options(_without_second_average(options), assigned)


def _for_training(trained: Array, average: Array, now: Array) -> Array:
    """Return `trained`, moved by as much as `now` has been from its average."""
    if equal(now, average) or equal(now, trained):
        return trained
    moved = astype(at_least_float32(now) + numerics.difference(trained, average), now.dtype)
    return array_namespace(now).where(now == average, trained, moved)


def _like(weights: Array, array: Array) -> Array:
    is_alike = weights.dtype == array.dtype and place_of(weights) == place_of(array)
    return weights if is_alike else own_copy(weights, like=array)


def _without_second_average(options: Options) -> Options:
    if options.average_decay is not None:
        raise ValueError(
            "AdamWScheduleFree cannot take average_decay, because it has an average of its own; "
            "leave the option out, and use eval() or averaged()"
        )
    return options
