from tests.rules.case import Call, Class, Function
from tests.rules.problem import FALLING_RATE, MASK, matrices

UNUSUAL = {"b1": 0.7, "b2": 0.8, "eps": 1e-2, "eps_root": 1e-3, "weight_decay": 0.2}


def distance_case(**arguments):
    def peer(optax):
        # optax's sums have the shape (1,), which a 0-d parameter would take on.
        inner = optax.scale_by_distance_over_gradients(**arguments)

        def init(params):
            state = inner.init(params)
            sums = {name: s[0] for name, s in state.grad_sum_of_squares.items()}
            return state._replace(grad_sum_of_squares=sums)

        return optax.GradientTransformation(init, inner.update)

    return Function(Call("scale_by_distance_over_gradients", **arguments), peer, complex=False)


CASES = [
    Function(Call("lars", learning_rate=0.1)),
    Function(
        Call(
            "lars",
            learning_rate=FALLING_RATE,
            weight_decay=0.2,
            weight_decay_mask=matrices,
            trust_coefficient=0.5,
            eps=0.1,
            trust_ratio_mask=MASK,
            momentum=0.5,
            nesterov=True,
        )
    ),
    Function(Call("fromage", learning_rate=0.1)),
    Function(Call("fromage", learning_rate=FALLING_RATE, min_norm=0.5)),
    Function(Call("scale_by_novograd")),
    Function(Call("scale_by_novograd", **UNUSUAL)),
    Function(Call("novograd", learning_rate=0.1)),
    Function(Call("novograd", learning_rate=FALLING_RATE, **UNUSUAL)),
    Function(Call("scale_by_param_block_norm"), steps=3),
    Function(Call("scale_by_param_block_norm", min_scale=5.0), steps=3),
    Function(Call("scale_by_param_block_rms"), steps=3),
    Function(Call("scale_by_param_block_rms", min_scale=1.2), steps=3),
    Function(Call("normalize_by_update_norm")),
    Function(Call("normalize_by_update_norm", scale_factor=-0.5, eps=0.1)),
    Function(Call("centralize"), shapes={"kernel": (3, 2, 5), "weight": (7, 11), "bias": (11,)}),
    distance_case(),
    distance_case(reps_rel=0.1, eps=0.5, global_scale=-2.0),
    Class(Call("LAMB"), Call("lamb", 1e-3)),
    Class(
        Call("LAMB", lr=0.05, betas=(0.7, 0.8), eps=1e-2, weight_decay=0.2),
        Call("lamb", 0.05, 0.7, 0.8, 1e-2, weight_decay=0.2),
    ),
]
