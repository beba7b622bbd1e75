"""The class `LBFGS`."""

import contextlib
from typing import Any

from optimcore import tree
from optimcore.arrays import joining, validation
from optimcore.arrays.memory import place_of
from optimcore.optimizers.classes.base import FixedRuleOptimizer
from optimcore.optimizers.keywords import OptionKeywords, Unpack
from optimcore.transforms.base import ScalarOrSchedule
from optimcore.transforms.lbfgs_iterations import lbfgs_rule


class LBFGS(FixedRuleOptimizer):
    """Limited-memory BFGS: `p -= t * H g`, up to `max_iter` times in one `step(closure)`.

    `H` is the estimate of the inverse Hessian that `scale_by_lbfgs` describes. It is for losses
    without noise, takes one group of parameters, and runs eagerly. From Liu and Nocedal, 1989, "On
    the limited memory BFGS method for large scale optimization".

    Args:
        params: The parameters, in any form that `Optimizer` takes other than several groups.
        lr: The step `t`, or the first that a line search tries: a number or a schedule.
        max_iter: The most iterations in one step.
        max_eval: The most calls of the closure in one step, though a line search needs two. By
            default a step ends after `max_iter * 5 // 4`, which a search may pass by one.
        tolerance_grad: A step ends when no element of the gradient is larger.
        tolerance_change: A step ends when the loss, or every parameter, changes by less.
        history_size: How many iterations to remember. Each takes twice the size of the parameters.
        line_search_fn: `"strong_wolfe"` searches for `t`, and backs off from a loss that is not
            finite. With `None`, `t` is `lr`.
        **options: Those of `Optimizer` that suit a rule that evaluates the loss.
    """

    rule = staticmethod(lbfgs_rule)
    _extra_keys = ("value", "value_and_grad_fn")

    def __init__(
        self,
        params: Any,
        lr: ScalarOrSchedule = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: ScalarOrSchedule = 1e-7,
        tolerance_change: ScalarOrSchedule = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
        **options: Unpack[OptionKeywords],
    ) -> None:
        if max_eval is None and line_search_fn is None:
            max_eval = validation.whole("max_iter", max_iter) * 5 // 4
        super().__init__(locals())

    def _keywords(self, value: Any, extra: Any, closure: Any) -> dict[str, Any] | None:
        keywords = super()._keywords(value, extra, closure)
        with contextlib.suppress(MemoryError):  # Separate leaves only take more launches.
            self._join_ring("old_stps")
            self._join_ring("old_dirs")
        return keywords

    def _join_ring(self, name: str) -> None:
        """Make a ring's CuPy leaves views of one matrix, unless they are. Loads keep them so."""
        state = self._stepper.state
        [rule] = state.whole().rule
        ring = getattr(rule, name, None)  # A subclass may have another rule.
        if not joining.can_join(ring) or joining.matrix_under(ring) is not None:
            return
        leaves = tree.leaves(ring)
        with place_of(leaves[0]).activated():
            views = joining.split(joining.joined(ring, 1), rule.d)
        new = dict(zip(map(id, leaves), tree.leaves(views), strict=True))
        self._stepper.adopt(state.holding([new.get(id(x), x) for x in state.leaves()]))
