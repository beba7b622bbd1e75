"""The class for Adafactor."""

from typing import Any, ClassVar

from optimcore.optimizers.classes.base import PerParameterOptimizer
from optimcore.optimizers.rule import Rule
from optimcore.transforms.base import GradientTransformation, ScalarOrSchedule
from optimcore.transforms.class_rules.adafactor import adafactor_rule
from optimcore.transforms.combining import per_leaf
from optimcore.transforms.complex import require_real


class Adafactor(PerParameterOptimizer):
    """Adafactor, which keeps second moments only for a matrix's rows and columns.

    ```
    v = outer(row, column) / max(mean(row), eps[0])
    u = g / max(sqrt(v), eps[0])
    p -= min(lr, 1 / sqrt(t)) * max(rms(p), eps[1]) * u / max(1, rms(u) / d)
    ```

    `row` and `column` are moving averages of `g**2` over the last two axes; a vector keeps all of
    `v`. Complex parameters are refused, as in PyTorch. From Shazeer and Stern, 2018, "Adafactor:
    adaptive learning rates with sublinear memory cost".

    Args:
        params: The parameters, in any form that `Optimizer` takes.
        lr: The largest step, relative to the parameter: a number or a schedule.
        beta2_decay: The newest square has the weight `t**beta2_decay`.
        eps: The two floors. `None` is the machine epsilon of the state's dtype.
        d: The largest `rms(u)`.
        weight_decay: The share of `p` that a step removes, for each unit of `lr`.
        maximize: Whether to go uphill.
        **options: Those of `Optimizer`, such as `clip_norm`.
    """

    _state_keys: ClassVar[dict[str, str]] = {
        "count": "step",
        "v_row": "row_var",
        "v_col": "col_var",
        "v": "variance",
    }

    def __init__(
        self,
        params: Any,
        lr: ScalarOrSchedule = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        hyperparams = {
            "lr": lr,
            "beta2_decay": beta2_decay,
            "eps": eps,
            "d": d,
            "weight_decay": weight_decay,
            "maximize": maximize,
        }
        super().__init__(params, adafactor_rule, hyperparams, **options)

    def _describe(self, rule: Any) -> Rule:
        return Rule(rule, "Adafactor", _for_each_real_parameter, self._state_keys)


def _for_each_real_parameter(inner: GradientTransformation) -> GradientTransformation:
    def init(param: Any) -> Any:
        require_real(param, "Adafactor")
        return inner.init(param)

    return per_leaf(GradientTransformation(init, inner.update))
