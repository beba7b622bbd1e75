"""The step function as it is traced: with a user's code, and all that it holds, in a sandbox."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

from optimcore.fusion.sandbox.guards import root
from optimcore.fusion.sandbox.sandbox import Sandbox
from optimcore.optimizers.static_args import StaticArgs
from optimcore.optimizers.step.function import StepFunction
from optimcore.transforms.base import GradientTransformation


@dataclasses.dataclass(frozen=True)
class _SandboxedArgs(StaticArgs):
    sandbox: Sandbox

    def build(self, group: int, dynamic_args: Sequence[Any]) -> GradientTransformation:
        sandbox, rule = self.sandbox, copy.copy(self.rule)
        rule.source = sandbox.enter(root(rule.source, rule.name), is_ours=True)
        rule.wrap = sandbox.enter(root(rule.wrap, "wrap"))
        arguments = self.arguments(group, dynamic_args)
        built = rule.build({name: sandbox.enter(root(x, name)) for name, x in arguments.items()})
        if sandbox.has_run_user_code and not rule.is_ready:
            sandbox.watch.all_within(built.update, "what the factory made")
        return built


def sandboxed(step: StepFunction, sandbox: Sandbox) -> StepFunction:
    """Return `step`, with rules that are built in `sandbox`."""
    fields = (getattr(step.static_args, field.name) for field in dataclasses.fields(StaticArgs))
    return dataclasses.replace(step, static_args=_SandboxedArgs(*fields, sandbox))  # type: ignore[call-arg]
