"""Different transformations for different parameters, and none for the frozen ones."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from optimcore import tree
from optimcore.arrays import pytrees
from optimcore.arrays.wording import brief, some
from optimcore.transforms import base
from optimcore.transforms.combining import wrapped
from optimcore.transforms.masking import MaskOrFn, masked
from optimcore.transforms.stateless import set_to_zero
from optimcore.tree import Tree, groups
from optimcore.tree.core import made_for


class PartitionState(NamedTuple):
    """For each label, the `MaskedState` of its transformation."""

    inner_states: Mapping[Any, Any]


@base.recorded
def partition(
    transforms: Mapping[Any, base.GradientTransformation],
    param_labels: Tree | Callable[[Tree], Tree],
    *,
    mask_compatible_extra_args: bool = False,
) -> base.GradientTransformationExtraArgs:
    """Give each parameter the transformation that its label names: `u = transforms[label](g)`.

    Each transformation sees only its own parameters, so its norms span only those.

    Args:
        transforms: A transformation for each label.
        param_labels: A tree of labels like the parameters, in which one label may stand for a whole
            subtree; or a function that makes one from the parameters' structure and shapes.
        mask_compatible_extra_args: As for `masked`.
    """
    if not isinstance(transforms, Mapping):
        raise TypeError(f"transforms must map labels to transformations, not {brief(transforms)}")
    inners = {label: wrapped(f"transforms[{label!r}]", tx) for label, tx in transforms.items()}

    def parts(values: Tree) -> dict[Hashable, base.GradientTransformation]:
        values = groups.completed(values)
        labels = made_for(values, param_labels)
        _check_labels(labels, values, list(inners))
        return {
            label: masked(
                inner, _equal(labels, label), mask_compatible_extra_args=mask_compatible_extra_args
            )
            for label, inner in inners.items()
        }

    def init(params: Tree) -> PartitionState:
        return PartitionState({label: part.init(params) for label, part in parts(params).items()})

    def update(
        updates: Tree, state: PartitionState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, PartitionState]:
        states = {}
        for label, part in parts(updates).items():
            own = state.inner_states[label]
            updates, states[label] = part.update(updates, own, params, **extra_args)
        return updates, PartitionState(states)

    return base.GradientTransformationExtraArgs(init, update)


multi_transform = partition
MultiTransformState = PartitionState


def _equal(labels: Tree, wanted: Hashable) -> Tree:
    return tree.map(lambda label: label == wanted, labels)


def _check_labels(labels: Tree, values: Tree, known: list[Hashable]) -> None:
    paths, leaves, _ = pytrees.flatten_with_path(labels)
    try:
        tree.map(lambda label, subtree: None, labels, values)
    except ValueError as error:
        raise ValueError(
            f"param_labels must be a tree like the parameters, or a prefix of them: {error}"
        ) from None
    for path, label in zip(paths, leaves, strict=True):
        if label not in known:
            where = repr(".".join(map(str, path))) if path else "the parameters"
            raise ValueError(
                f"the label {brief(label)} of {where} has no transformation; "
                f"transforms has {some(known)}"
            )


@base.recorded
def freeze(mask: MaskOrFn) -> base.GradientTransformationExtraArgs:
    """Hold some parameters still: `u = 0` where `mask` is true, and `u = g` elsewhere.

    Put it last in a chain, or a later weight decay or momentum moves them all the same. `mask` is
    as for `masked`.
    """
    return masked(set_to_zero(), mask)


@base.recorded
def selective_transform(
    optimizer: base.GradientTransformation, *, freeze_mask: MaskOrFn
) -> base.GradientTransformationExtraArgs:
    """Train some parameters: `u = 0` where `freeze_mask` is true, and `optimizer(g)` elsewhere.

    Unlike a chain that ends in `freeze`, this keeps no state for the frozen ones. `freeze_mask` is
    a mask as for `masked`.
    """

    def labels(values: Tree) -> Tree:
        flags = made_for(values, freeze_mask)
        return tree.map(lambda frozen: "freeze" if frozen else "train", flags)

    return partition({"train": wrapped("optimizer", optimizer), "freeze": set_to_zero()}, labels)
