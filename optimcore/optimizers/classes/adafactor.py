"""The class for Adafactor."""

import math
from typing import Any

from optimcore import tree
from optimcore.arrays import validation
from optimcore.arrays.namespace import array_namespace
from optimcore.optimizers import upgrade
from optimcore.optimizers.classes.base import PerParameterOptimizer
from optimcore.optimizers.classes.links import orient, pair
from optimcore.optimizers.keywords import ClassKeywords, Unpack
from optimcore.transforms.adafactor import scale_by_factored_rms
from optimcore.transforms.base import GradientTransformation, ScalarOrSchedule
from optimcore.transforms.clipping import clip_by_block_rms
from optimcore.transforms.combining import chain, per_leaf
from optimcore.transforms.complex import require_real
from optimcore.transforms.normalizing import scale_by_param_block_rms
from optimcore.transforms.numerics import times
from optimcore.transforms.scaling import scale
from optimcore.transforms.weight_decay import add_share_of_weights
from optimcore.tree import Tree

upgrade.serve_old_names(__name__, "_for_each_real_parameter")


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
        lr: The largest step, relative to the parameter: a number or a schedule.
        beta2_decay: The newest square has the weight `t**beta2_decay`.
        eps: The two floors. `None` is the machine epsilon of the state's dtype.
        d: The largest `rms(u)`.
        weight_decay: The share of `p` that a step removes, for each unit of `lr`.
    """

    state_keys = {"count": "step", "v_row": "row_var", "v_col": "col_var", "v": "variance"}

    def __init__(
        self,
        params: Any,
        lr: ScalarOrSchedule = 1e-2,
        beta2_decay: ScalarOrSchedule = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: ScalarOrSchedule = 1.0,
        weight_decay: ScalarOrSchedule = 0.0,
        *,
        maximize: bool = False,
        **options: Unpack[ClassKeywords],
    ) -> None:
        super().__init__(locals())

    @staticmethod
    def rule(
        lr: float,
        beta2_decay: float,
        eps: tuple[float | None, float],
        d: float,
        weight_decay: float,
        maximize: bool,
    ) -> GradientTransformation:
        lr = validation.non_negative("lr", lr)
        beta2_decay = validation.real(
            "beta2_decay", beta2_decay, "a finite number, 0 or less", lambda x: -math.inf < x <= 0
        )
        floor, min_scale = pair("eps", eps)
        if floor is not None:
            floor = validation.non_negative("eps[0]", floor)
        direction = chain(
            scale_by_factored_rms(True, -beta2_decay, 0, 0, 0.0, last_axes=True, floor=floor),
            clip_by_block_rms(validation.real("d", d, "a number, 1 or more", lambda x: x >= 1)),
            scale_by_param_block_rms(validation.non_negative("eps[1]", min_scale)),
        )

        # The rate reads the moments' count, since the state has room for only one `step`.
        def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
            updates, state = direction.update(updates, state, params)
            xp = array_namespace(updates)
            rate = xp.minimum(lr, 1 / xp.sqrt(state[0].count))
            return tree.map(lambda u: times(rate, u), updates), state

        return chain(
            orient(maximize),
            GradientTransformation(direction.init, update),
            add_share_of_weights(lr * validation.non_negative("weight_decay", weight_decay)),
            scale(-1.0),
        )

    @staticmethod
    def wrap(tx: GradientTransformation) -> GradientTransformation:
        def init(param: Any) -> Any:
            require_real(param, "Adafactor")
            return tx.init(param)

        return per_leaf(GradientTransformation(init, tx.update))
