"""Estimate the gradient of `E[f(x)]` with respect to the parameters of the distribution of `x`.

`function` is `f`: it takes one sample and returns a number. `params` is a tuple or list of arrays,
`rng` an integer key, and `num_samples` the number of samples to draw.

Each estimator returns one array a parameter, of shape `(num_samples, *param.shape)`. Its mean over
the first axis is the gradient, and its spread tells the error. A distribution other than
`multi_normal` brings its own derivatives, by the methods that `score_function_jacobians` and
`pathwise_jacobians` name. `control_delta_method` and `moving_avg_baseline` return the three
functions that `control_variates_jacobians` describes.
"""

import lazy_loader

# __init__.pyi lists the public names. Each is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
