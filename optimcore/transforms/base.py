"""What a transformation is, and how its updates reach the parameters."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from optimcore.arrays import validation
from optimcore.arrays.namespace import Array, Scalar, array_namespace, astype, dtype_name, is_number
from optimcore.transforms import mistakes
from optimcore.transforms.recipes import describe, recipe_of
from optimcore.transforms.recipes import recorded as recorded
from optimcore.tree import Tree
from optimcore.tree.averages import is_integral
from optimcore.tree.core import map_present

Schedule: TypeAlias = Callable[[Scalar], Scalar]
ScalarOrSchedule: TypeAlias = float | Schedule

ArrayTree: TypeAlias = Tree
OptState: TypeAlias = Tree
Params: TypeAlias = Tree
Updates: TypeAlias = Tree

_Marked = TypeVar("_Marked")


class TransformInitFn(Protocol):
    """The type of a rule's `init`."""

    def __call__(self, params: Params) -> OptState:
        """Return the first state."""


class TransformUpdateFn(Protocol):
    """The type of a rule's `update`."""

    def __call__(
        self, updates: Updates, state: OptState, params: Params = None
    ) -> tuple[Updates, OptState]:
        """Return new updates and a new state."""


class TransformUpdateExtraArgsFn(Protocol):
    """The type of an `update` that also takes keywords."""

    def __call__(
        self, updates: Updates, state: OptState, params: Params = None, **extra_args: Any
    ) -> tuple[Updates, OptState]:
        """Return new updates and a new state."""


class GradientTransformation(NamedTuple):
    """A rule, as two pure functions.

    One from a factory of ours prints and pickles as the call that built it, such as `adam(0.1)`.

    Attributes:
        init: `init(params)` returns the first state.
        update: `update(updates, state, params=None)` returns new updates and a new state.
    """

    init: Callable[[Tree], Any]
    update: Callable[..., tuple[Tree, Any]]

    def __repr__(self) -> str:
        if recipe := recipe_of(self):
            return repr(recipe)
        return f"{type(self).__name__}({describe(self.init)}, {describe(self.update)})"


class GradientTransformationExtraArgs(GradientTransformation):
    """A rule whose `update` also takes keywords, such as `value`, and ignores unknown ones."""

    __slots__ = ()


class EmptyState(NamedTuple):
    """The state of a rule that remembers nothing."""


# optax's older names for `EmptyState`.
AdaptiveGradClipState = AddDecayedWeightsState = ClipByGlobalNormState = EmptyState
ClipState = ScaleByTrustRatioState = ScaleState = EmptyState


def init_empty_state(params: Tree) -> EmptyState:
    """The `init` of a rule that remembers nothing."""
    return EmptyState()


def without_state(function: Callable[[Tree, Tree], Tree]) -> GradientTransformation:
    """Return the rule `u = function(g, p)`. Unlike `stateless`, it leaves 16-bit arrays narrow."""

    def update(updates: Tree, state: EmptyState, params: Tree = None) -> tuple[Tree, EmptyState]:
        return function(updates, params), state

    return GradientTransformation(init_empty_state, update)


@recorded
def with_extra_args_support(tx: GradientTransformation) -> GradientTransformationExtraArgs:
    """Let `tx.update` be called with keywords, which it ignores unless it asked for them."""
    if isinstance(tx, GradientTransformationExtraArgs):
        return tx
    # optax marks such rules with a class of the same name.
    if any(kind.__name__ == GradientTransformationExtraArgs.__name__ for kind in type(tx).__mro__):
        return GradientTransformationExtraArgs(tx.init, tx.update)

    def update(updates: Tree, state: Any, params: Tree = None, **extra_args: Any) -> Any:
        return mistakes.pair(tx.update(updates, state, params))

    return GradientTransformationExtraArgs(tx.init, update)


def marked(**marks: bool | str) -> Callable[[_Marked], _Marked]:
    """Return a decorator that sets attributes for `Optimizer` to read.

    In the body of a named tuple, a type checker would take them for fields.

    Args:
        **marks: On a state's class, `evaluates_loss=True` if the rule needs the closure,
            `handles_nonfinite=True` if it deals with NaN gradients itself,
            `loads_defaults=True` if a saved state may lack the fields that have defaults, or
            `functional_only="why"` if `Optimizer` must refuse it. On a factory,
            `keeps_hyperparameters=True` if only the values in its rule's state count, or
            `has_secret_key=True` if its `key` or `seed` must not be printed.
    """

    def mark(target: _Marked) -> _Marked:
        for name, value in marks.items():
            setattr(target, name, value)
        return target

    return mark


def require_params(params: Tree, rule: str) -> None:
    """Refuse a call of `update` without the parameters, for a rule that reads them."""
    if params is None:
        raise ValueError(f"{rule} needs the parameters: call update(updates, state, params)")


def apply_updates(params: Tree, updates: Tree) -> Tree:
    """Return `params + updates`, leaf by leaf. Each parameter keeps its dtype."""

    def apply(param: Array, update: Array) -> Array:
        if update is None:
            return param
        moved = param + update
        if is_number(param):
            return moved
        if (
            is_integral(param)
            and not is_integral(moved)
            and validation.is_known_to_fail(moved == array_namespace(moved).round(moved))
        ):
            raise ValueError(
                f"a parameter of dtype {dtype_name(param.dtype)} would truncate its update; make "
                "it floating, or give it no update, as with set_to_zero"
            )
        return astype(moved, param.dtype)

    return map_present(apply, params, updates)
