"""Estimate the gradient of `E[f(x)]` with respect to the parameters of the distribution of `x`.

Each estimator returns one array a parameter, of shape `(num_samples, *param.shape)`. Its mean over
the first axis is the gradient, and its spread tells the error. A distribution other than
`multi_normal` brings its own derivatives, by the methods that `score_function_jacobians` and
`pathwise_jacobians` name.
"""

from optimcore.monte_carlo.control_variates import control_delta_method, moving_avg_baseline
from optimcore.monte_carlo.controlled import control_variates_jacobians
from optimcore.monte_carlo.estimators import pathwise_jacobians, score_function_jacobians
from optimcore.monte_carlo.measure_valued import measure_valued_jacobians

__all__ = [
    "control_delta_method",
    "control_variates_jacobians",
    "measure_valued_jacobians",
    "moving_avg_baseline",
    "pathwise_jacobians",
    "score_function_jacobians",
]
