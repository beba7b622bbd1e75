"""One step as a pure function. It is run as it stands, or traced."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from optimcore import tree, validation
from optimcore.control import select
from optimcore.memory import place_of
from optimcore.namespace import (
    Array,
    array_namespace,
    astype,
    at_least_float32,
    is_16_bit,
    widest_float,
)
from optimcore.optimizers.hyperparameters import Hyperparameters
from optimcore.optimizers.parameters import Parameters, Path
from optimcore.optimizers.state import State, Whole
from optimcore.transforms.clipping import clip, scale_to_norm
from optimcore.tree.norms import wide_norm


@dataclass
class Options:
    """What every optimizer takes besides its rule. `Optimizer` describes them."""

    clip_norm: float | None = None
    clip_value: float | None = None
    fused: bool | None = None

    def __post_init__(self) -> None:
        if self.clip_norm is not None:
            self.clip_norm = validation.positive("clip_norm", self.clip_norm)
        if self.clip_value is not None:
            self.clip_value = validation.positive("clip_value", self.clip_value)
        if self.fused is not None and not isinstance(self.fused, bool | np.bool_):
            raise TypeError(f"fused must be None, True or False, not {self.fused!r}")

    def changed(self) -> dict[str, Any]:
        """Return the options that differ from their defaults."""
        defaults = vars(Options())
        return {name: value for name, value in vars(self).items() if value != defaults[name]}


@dataclass
class Update:
    """The options and the rule, over flat lists with `None` for a parameter that has no data."""

    parameters: Parameters
    hyperparameters: Hyperparameters
    options: Options

    def init(self, arrays: list[Array]) -> Whole:
        """Return the first state."""
        hyperparameters = self.hyperparameters
        trees = self.parameters.as_trees(tree.map(at_least_float32, arrays))
        rule = [
            hyperparameters.build(group, hyperparameters.settings).init(params)
            for group, params in enumerate(trees)
        ]
        norm = None
        if self.options.clip_norm is not None and (leaves := tree.leaves(arrays)):
            norm = place_of(leaves[0]).zeros((), widest_float(leaves[0]))
        residual = tree.map(
            lambda p: place_of(p).zeros(p.shape, place_of(p).xp.float32) if is_16_bit(p) else None,
            arrays,
        )
        return Whole(0, norm, rule, self.parameters.as_trees(residual))

    def lay_out(self, whole: Whole, arrays: list[Array], owners: dict[Path, int]) -> State:
        """Return the storage for a state of these parameters."""
        shapes = [None if array is None else tuple(array.shape) for array in arrays]
        return State(whole, self.parameters, shapes, owners, self.hyperparameters.rule.state_keys)

    def apply(
        self,
        layout: State,
        state: Whole,
        arrays: list[Array],
        gradients: list[Array],
        present: list[Any],
        settings: list[Any],
        extra: dict[str, Any],
    ) -> tuple[list[Array], Whole]:
        """Return the new parameters and state. Gradients that are not `present` are zeros."""
        parameters = self.parameters
        residuals = parameters.from_trees(state.residual)
        masters = list(map(_master, arrays, residuals))
        gradients = tree.map(lambda g, p: astype(g, p.dtype), gradients, masters)
        gradients, norm = self._clip(gradients)

        updates, rule = [], []
        trees = zip(parameters.as_trees(gradients), parameters.as_trees(masters), strict=True)
        for group, (grads, params) in enumerate(trees):
            transformation = self.hyperparameters.build(group, settings)
            if layout.evaluates_loss:
                extra = {"grad": grads, **extra}
            update, own = transformation.update(grads, state.rule[group], params, **extra)
            updates.append(update)
            rule.append(own)

        new_arrays = list(arrays)
        for position, update in enumerate(parameters.from_trees(updates)):
            if update is not None and arrays[position] is not None:
                master = self._moved(position, masters[position], update)
                rounded = astype(master, arrays[position].dtype)
                new_arrays[position] = _choose(present[position], rounded, arrays[position])
                if residuals[position] is not None:
                    residuals[position] = _rounding_error(master, rounded)
        norm = None if norm is None else astype(norm, state.grad_norm.dtype)
        new_state = Whole(state.steps + 1, norm, rule, parameters.as_trees(residuals))
        return new_arrays, layout.keep_absent(
            new_state, state, lambda owner, new, old: _choose(present[owner], new, old)
        )

    def _clip(self, gradients: list[Array]) -> tuple[list[Array], Any]:
        options = self.options
        if options.clip_value is not None:
            gradients, _ = clip(options.clip_value).update(gradients, None)
        if options.clip_norm is None:
            return gradients, None
        norm = wide_norm(gradients)
        return scale_to_norm(gradients, norm, options.clip_norm), norm

    def _moved(self, position: int, master: Array, update: Array) -> Array:
        moved = astype(master + update, master.dtype)
        if moved.shape != master.shape:
            raise ValueError(
                f"the rule gave an update of shape {tuple(update.shape)} for parameter "
                f"{self.parameters.names[position]!r} of shape {tuple(master.shape)}; a rule that "
                "needs other shapes can only be used in the functional form"
            )
        return moved


def _choose(present: Any, new: Any, old: Any) -> Any:
    if type(present) is bool:
        return new if present else old
    return select(present, new, old)


def _master(array: Array, residual: Array) -> Array:
    """Return a parameter in full precision. Unlike a master copy, this follows the user's edits."""
    return array if residual is None else at_least_float32(array) + residual


def _rounding_error(master: Array, rounded: Array) -> Array:
    xp = array_namespace(master)
    error = master - at_least_float32(rounded)
    # After an overflow, a weight that the user repairs must not turn to NaN again.
    return xp.where(xp.isfinite(error), error, 0.0)
