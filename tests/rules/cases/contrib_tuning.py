"""Rules that choose their own step size, and wrappers of other rules."""

from tests.rules.case import Call, Function, Refusal
from tests.rules.problem import FALLING_RATE, matrices

DECAY = {"weight_decay": 0.2, "mask": matrices}
DISTANCE = {
    "betas": (0.7, 0.8),
    "eps": 1e-2,
    "estim_lr0": 0.05,
    "weight_decay": 0.2,
    "weight_decay_mask": matrices,
}
BOUND = {"lower_bound": 0.1, "weight_decay": 0.02, "adapt_lower_bound": True}
SGD = Call("sgd", 0.1, momentum=0.5)
CLIMB = Call("chain", Call("contrib.normalize"), Call("sgd", 0.05, momentum=0.5))
IMPATIENT = {
    "factor": 0.5,
    "patience": 2,
    "rtol": 0.1,
    "atol": 0.1,
    "cooldown": 1,
    "accumulation_size": 2,
    "min_scale": 0.2,
}
LOSSES = (9.0, 7.0, 8.0, 30.0, 0.5, 2.0, 1.0, 0.499, 4.0, 3.0, 0.2, 6.0)


def loss(params, grads, step):
    return {"value": LOSSES[step % len(LOSSES)]}


def real(call, **options):
    return Function(call, complex=False, **options)


def plateau(steps, **arguments):
    call = Call("contrib.reduce_on_plateau", **arguments)

    def with_32_bit_counts(optax):
        """The parity test widens optax's counts, which this rule's branches cannot take."""
        tx = call.make(optax)

        def update(updates, state, params, **keywords):
            state = optax.tree.cast_like(state, tx.init(params))
            return tx.update(updates, state, params, **keywords)

        return optax.GradientTransformationExtraArgs(tx.init, update)

    return real(call, peer=with_32_bit_counts, steps=steps, extra=loss)


CASES = [
    real(Call("contrib.scale_by_cocob", alpha=3.0, eps=0.5)),
    real(Call("contrib.cocob")),
    real(Call("contrib.cocob", learning_rate=FALLING_RATE, alpha=3.0, eps=1e-2, **DECAY)),
    real(Call("contrib.dadapt_adamw")),
    real(Call("contrib.dadapt_adamw", learning_rate=FALLING_RATE, **DISTANCE)),
    real(Call("contrib.prodigy")),
    real(
        Call(
            "contrib.prodigy",
            learning_rate=FALLING_RATE,
            beta3=0.6,
            estim_lr_coef=50.0,
            safeguard_warmup=True,
            **DISTANCE,
        )
    ),
    Function(Call("contrib.dog")),
    Function(Call("contrib.dog", learning_rate=2.0, init_step=("distance", 0.1), eps=0.1, **DECAY)),
    Function(Call("contrib.dog", init_step=("learning_rate", 0.1))),
    Function(Call("contrib.dowg")),
    Function(Call("contrib.dowg", learning_rate=2.0, init_estim_sq_dist=0.1, eps=0.1, **DECAY)),
    real(Call("contrib.momo"), extra=loss),
    real(Call("contrib.momo", learning_rate=FALLING_RATE, beta=0.5, **BOUND), extra=loss),
    real(Call("contrib.momo_adam"), extra=loss),
    real(
        Call("contrib.momo_adam", learning_rate=FALLING_RATE, b1=0.5, b2=0.8, eps=1e-2, **BOUND),
        extra=loss,
    ),
    # The default scale moves float32 parameters by a few roundings; test_contrib.py checks it.
    real(
        Call(
            "contrib.mechanize",
            base_optimizer=SGD,
            weight_decay=0.1,
            eps=1e-3,
            s_init=0.1,
            num_betas=3,
        )
    ),
    Function(Call("contrib.schedule_free", Call("sgd", FALLING_RATE), FALLING_RATE)),
    Function(
        Call(
            "contrib.schedule_free",
            base_optimizer=SGD,
            learning_rate=0.1,
            b1=0.5,
            weight_lr_power=1.0,
        )
    ),
    Function(Call("contrib.schedule_free_sgd")),
    Function(
        Call(
            "contrib.schedule_free_sgd",
            learning_rate=0.1,
            warmup_steps=4,
            b1=0.7,
            weight_decay=0.2,
            weight_lr_power=1.5,
        )
    ),
    Function(Call("contrib.schedule_free_adamw")),
    Function(
        Call(
            "contrib.schedule_free_adamw",
            learning_rate=0.1,
            warmup_steps=4,
            b1=0.7,
            b2=0.8,
            eps=1e-2,
            weight_decay=0.2,
            weight_lr_power=1.5,
        )
    ),
    Function(Call("contrib.normalize")),
    Function(Call("contrib.sam", optimizer=SGD, adv_optimizer=CLIMB)),
    Function(
        Call(
            "contrib.sam",
            Call("adamw", 0.1, weight_decay=0.2),
            CLIMB,
            sync_period=3,
            reset_state=False,
        ),
        steps=11,
    ),
    plateau(steps=24),
    plateau(steps=26, **IMPATIENT),
    Function(
        Call("contrib.split_real_and_imaginary", Call("contrib.madgrad", 0.1, weight_decay=0.2))
    ),
    Refusal(Call("contrib.prodigy", betas=(0.9, 1.0)), r"betas\[1\] must be a number in"),
    Refusal(Call("contrib.dadapt_adamw", estim_lr0=0.0), "estim_lr0 must be a number above 0"),
    Refusal(Call("contrib.dog", init_step=("rate", 0.1)), "init_step must be a pair of"),
    Refusal(Call("contrib.dog", init_step=0.1), "init_step must be a pair of"),
    Refusal(Call("contrib.mechanize", 0.1), "base_optimizer must be a transformation"),
    Refusal(Call("contrib.schedule_free_sgd", b1=0.0), r"b1 must be a number in \(0, 1\]"),
    Refusal(Call("contrib.sam", SGD, CLIMB, sync_period=0), "sync_period must be a whole number"),
    Refusal(Call("contrib.sam", SGD, CLIMB, batch_axis_name="batch"), "in grad_fn"),
    Refusal(Call("contrib.reduce_on_plateau", factor=1.0), r"factor must be a number in \(0, 1\)"),
    Refusal(Call("contrib.reduce_on_plateau", rtol=0.0), "rtol and atol are both 0"),
]
