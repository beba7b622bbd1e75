"""The step function as it is traced: with a user's code, and all that it holds, in a sandbox."""

import copy
import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

from optimcore.arrays.context import setting
from optimcore.fusion.sandbox.guards import root
from optimcore.fusion.sandbox.library import is_dtype, is_pure
from optimcore.fusion.sandbox.sandbox import Sandbox
from optimcore.optimizers.static_args import DynamicArray, StaticArgs
from optimcore.optimizers.step.function import StepFunction
from optimcore.transforms.base import GradientTransformation, GradientTransformationExtraArgs
from optimcore.transforms.combining import is_per_leaf, per_leaf
from optimcore.tree.norms import folding


@dataclasses.dataclass(frozen=True)
class _SandboxedArgs(StaticArgs):
    sandbox: Sandbox
    repeats: bool

    def build(self, group: int, dynamic_args: Sequence[Any]) -> GradientTransformation:
        sandbox, rule = self.sandbox, copy.copy(self.rule)
        rule.source = sandbox.enter(root(rule.source, rule.name), is_ours=True)
        rule.wrap = sandbox.enter(root(rule.wrap, "wrap"))
        arguments = self.arguments(group, dynamic_args)
        is_built_in = is_pure(self.rule.source)  # It takes a dtype in any library's spelling.
        built = rule.build(
            {
                name: sandbox.enter(root(x, name), is_ours=is_built_in and is_dtype(x))
                for name, x in arguments.items()
            }
        )
        if sandbox.has_run_user_code and not rule.is_ready:
            sandbox.watch.all_within(built.update, "what the factory made")
        return _repeatable(built, sandbox) if self.repeats else built

    def array(self, template: DynamicArray) -> Any:
        guards, arrays = self.sandbox.guards, root(self.arrays, "the hyperparameters")
        read = guards.read(arrays, operator.getitem, template.key, template.key[1])
        # If it could not be traced as an input, `build` enters it like any other array.
        read.pinned |= guards.is_bypassed or read.path in guards.changes.concrete
        return read.value if read.pinned else self.sandbox.enter(read)


def _repeatable(tx: GradientTransformation, sandbox: Sandbox) -> GradientTransformation:
    """Return `tx`, in a form that refuses all by which it could tell two leaves of a kind apart."""
    if not is_per_leaf(tx):
        sandbox.graph.refuse("the rule may tie one parameter to another")

    def update(*args: Any, **extra_args: Any) -> Any:
        with setting(folding, None):
            result = tx.update(*args, **extra_args)
        sandbox.check_changes()  # The next leaf might undo a change.
        return result

    return per_leaf(GradientTransformationExtraArgs(tx.init, update))


def sandboxed(step: StepFunction, sandbox: Sandbox, repeats: bool) -> StepFunction:
    """Return `step`, with rules that are built in `sandbox`, for a trace that `repeats` or not."""
    fields = (getattr(step.static_args, field.name) for field in dataclasses.fields(StaticArgs))
    static_args = _SandboxedArgs(*fields, sandbox, repeats)  # type: ignore[call-arg]
    return dataclasses.replace(step, static_args=static_args)
