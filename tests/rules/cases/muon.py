from functools import partial
from unittest import mock

from tests.rules import case
from tests.rules.case import Call, Refusal
from tests.rules.problem import FALLING_RATE, matrices

Function = partial(case.Function, steps=6)
Class = partial(case.Class, steps=6)

MATRICES = {"weight": (7, 11), "tall": (5, 3)}
LONG = {"weight": (3, 11), "tall": (13, 4)}
KERNEL = {"weight": (3, 4, 2, 5), "bias": (11,)}
TABLE = ((4.0, -6.9, 2.9), (3.7, -5.6, 2.3), (2.8, -3.0, 1.2))
UNUSUAL_CLASS = {"weight_decay": 0.3, "momentum": 0.6, "nesterov": False, "ns_steps": 3}


def stacked_axes(library):
    return {"weight": library.contrib.MuonDimensionNumbers((3, 0), -2), "bias": None}


def muon_of_optax(
    optax, lr=1e-3, weight_decay=0.1, momentum=0.95, nesterov=True, ns_steps=5, consistent_rms=None
):
    """The class's momentum differs from a sum by a factor, which the normalization removes."""
    rows_are_outputs = optax.contrib.MuonDimensionNumbers(1, 0)
    orthogonal = optax.contrib.muon(
        lr,
        ns_steps=ns_steps,
        beta=0.0,
        eps=0.0,
        weight_decay=weight_decay,
        muon_weight_dimension_numbers=rows_are_outputs,
        consistent_rms=consistent_rms,
    )
    return optax.chain(optax.trace(momentum, nesterov), orthogonal)


def muon_and_adamw(optax):
    rules = {True: muon_of_optax(optax, 0.02), False: optax.adamw(3e-4, weight_decay=1e-2)}
    return optax.partition(rules, matrices)


def masked_muon_and_adamw(optax):
    muon = muon_of_optax(optax, 0.05, **UNUSUAL_CLASS)
    rules = {True: muon, False: optax.adamw(0.01, 0.7, 0.8, 1e-2, weight_decay=0.2)}
    return optax.partition(rules, {"weight": False, "tall": True})


def galore_case(call, **fields):
    """optax decomposes in float32 whatever it is given, and so drops an imaginary part."""

    def in_float64(optax):
        tx, jnp = call.make(optax), optax.contrib._galore.jnp

        def update(*args):
            with mock.patch.object(jnp, "float32", jnp.float64):
                return tx.update(*args)

        return optax.GradientTransformation(tx.init, update)

    return Function(call, in_float64, complex=False, **fields)


class Made(Call):
    """An argument that a function makes from the library."""

    def __init__(self, make):
        super().__init__(make.__name__)
        self.make = make


def matrix_axes(library):
    return dict.fromkeys(MATRICES, library.contrib.MuonDimensionNumbers())


def kernel_axes(library):
    return {"weight": library.contrib.GaLoreDimensionNumbers((3, 0), (1, 2)), "bias": None}


CASES = [
    Function(
        Call("contrib.scale_by_muon"),
        Call("contrib.scale_by_muon", weight_dimension_numbers=Made(matrix_axes)),
        shapes=MATRICES,
    ),
    Function(
        Call(
            "contrib.scale_by_muon",
            ns_coeffs=TABLE,
            beta=0.7,
            nesterov=False,
            preconditioning="aol",
            weight_dimension_numbers=Made(matrix_axes),
        ),
        shapes=MATRICES,
    ),
    Function(Call("contrib.muon", learning_rate=0.1)),
    Function(
        Call(
            "contrib.muon",
            learning_rate=FALLING_RATE,
            ns_coeffs="dion",
            eps=1e-2,
            weight_decay=0.2,
            adaptive=True,
            preconditioning="spectral",
            adam_b1=0.7,
            adam_b2=0.8,
            adam_eps_root=1e-3,
            adam_weight_decay=0.1,
            adam_learning_rate=0.03,
            muon_weight_dimension_numbers=Made(stacked_axes),
            consistent_rms=0.2,
        ),
        shapes=KERNEL,
    ),
    Class(Call("Muon"), muon_of_optax, shapes=MATRICES),
    Class(Call("Muon", ns_steps=7), partial(muon_of_optax, ns_steps=7), shapes=LONG),
    Class(
        Call("Muon", lr=0.05, **UNUSUAL_CLASS, adjust_lr_fn="match_rms_adamw"),
        partial(muon_of_optax, lr=0.05, **UNUSUAL_CLASS, consistent_rms=0.2),
        shapes=MATRICES,
    ),
    Class(Call("MuonAdamW"), muon_and_adamw),
    Class(
        Call(
            "MuonAdamW",
            lr=0.05,
            adamw_lr=0.01,
            muon_mask={"weight": False, "tall": True},
            **UNUSUAL_CLASS,
            adamw_betas=(0.7, 0.8),
            adamw_eps=1e-2,
            adamw_weight_decay=0.2,
        ),
        masked_muon_and_adamw,
        shapes=MATRICES,
    ),
    galore_case(
        Call(
            "contrib.scale_by_galore",
            rank=2,
            update_proj_gap=4,
            base_optimizer=Call("scale_by_adam", b2=0.8),
        ),
        shapes=MATRICES,
    ),
    galore_case(Call("contrib.galore", learning_rate=0.1, rank=3)),
    galore_case(
        Call(
            "contrib.galore",
            learning_rate=FALLING_RATE,
            rank=2,  # Libraries disagree on the signs of the later singular vectors.
            update_proj_gap=4,
            scale=0.5,
            base_optimizer=Call("scale_by_adam", eps=0.1),
            weight_decay=0.2,
            weight_dimension_numbers=Made(kernel_axes),
        ),
        shapes=KERNEL,
    ),
    Refusal(Call("contrib.muon", 0.1, ns_coeffs="fast"), "ns_coeffs must be numbers or in"),
    Refusal(Call("contrib.muon", 0.1, ns_coeffs=(1.0, 2.0)), "ns_coeffs must be 3 numbers"),
    Refusal(Call("contrib.muon", 0.1, ns_coeffs="dion", ns_steps=3), "has 5 rows"),
    Refusal(Call("contrib.muon", 0.1, preconditioning="none"), "preconditioning must be one of"),
    Refusal(Call("contrib.galore", 0.1, rank=0), "rank must be a whole number, 1 or more"),
    Refusal(Call("Muon"), r"only matrices, and parameter 'bias' has shape \(11,\)"),
    Refusal(Call("MuonAdamW", ns_coefficients="fast"), "ns_coefficients must be numbers or in"),
    Refusal(Call("MuonAdamW", muon_mask=True), "only matrices, and parameter 'bias'"),
    Refusal(Call("MuonAdamW", adjust_lr_fn="rms"), "adjust_lr_fn must be one of"),
]
