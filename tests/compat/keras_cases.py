"""The runs that tf-keras and optimcore both make. This imports neither."""

import numpy as np

SHAPES = [(2, 2), (3,), ()]
STEPS = 6
CLIPPED = {"learning_rate": 0.1, "epsilon": 0.5}  # A small epsilon would hide the gradient's scale.

# A class, its arguments, and the attributes that are assigned before the fourth step.
CASES = {
    "adam": ("Adam", {}, {}),
    "adam_tuned": ("Adam", {"beta_1": 0.5, "beta_2": 0.75, "epsilon": 0.1, "name": "A"}, {}),
    "adam_amsgrad": ("Adam", {"beta_2": 0.5, "epsilon": 0.1, "amsgrad": True}, {}),
    "adam_decay": ("Adam", {"learning_rate": 0.125, "decay": 0.5}, {}),
    "adam_assigned": ("Adam", {}, {"lr": 0.25, "beta_1": 0.5, "epsilon": 0.125}),
    "adam_clipvalue": ("Adam", {**CLIPPED, "clipvalue": 0.5}, {}),
    "adam_clipnorm": ("Adam", {**CLIPPED, "clipnorm": 0.75}, {}),
    "adam_global_clipnorm": ("Adam", {**CLIPPED, "global_clipnorm": 1.0}, {}),
    "sgd": ("SGD", {}, {}),
    "sgd_value_then_norm": ("SGD", {"clipvalue": 0.5, "clipnorm": 0.75}, {}),
    "sgd_value_then_global": ("SGD", {"clipvalue": 0.5, "global_clipnorm": 1.0}, {}),
    "sgd_clip_assigned": ("SGD", {"clipvalue": 0.5}, {"clipvalue": None, "clipnorm": 0.5}),
    "sgd_momentum": ("SGD", {"momentum": 0.75, "decay": 0.5}, {"learning_rate": 0.25}),
    "sgd_nesterov": ("SGD", {"momentum": 0.75, "nesterov": True, "decay": 0.5}, {}),
    "rmsprop": ("RMSprop", {}, {}),
    "rmsprop_centered": ("RMSprop", {"centered": True, "epsilon": 0.1, "rho": 0.5}, {}),
    "rmsprop_momentum": ("RMSprop", {"momentum": 0.5, "epsilon": 0.1, "decay": 0.5}, {}),
    "rmsprop_both": ("RMSprop", {"momentum": 0.5, "epsilon": 0.1, "centered": True}, {}),
    "rmsprop_stopped": ("RMSprop", {"momentum": 0.5, "epsilon": 0.1}, {"momentum": 0.0}),
}


def values(seed):
    """Return one array a variable, from a formula, so that no random generator is relied on."""
    return [
        np.asarray(np.sin(7.0 * seed + 3 * i + 2 * np.arange(np.prod(shape))).reshape(shape))
        for i, shape in enumerate(SHAPES)
    ]


def run(optimizer, variables, assigned, convert=lambda gradient: gradient, steps=range(STEPS)):
    """Train. The second variable has no gradient at the third step."""
    for step in steps:
        if step == 3:
            for name, value in assigned.items():
                setattr(optimizer, name, value)
        gradients = [convert(gradient) for gradient in values(step + 1)]
        if step == 2:
            gradients[1] = None
        optimizer.apply_gradients(zip(gradients, variables, strict=True))
