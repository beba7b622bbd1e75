from tests.rules.case import Call, Function, Refusal
from tests.rules.problem import FALLING_RATE, MASK, matrices

CLIP = Call("clip_by_global_norm", 2.0)


def clipped_one_by_one(optax):
    return optax.partition(dict.fromkeys(MASK, CLIP.make(optax)), {name: name for name in MASK})


CASES = [
    Function(Call("chain"), peer=Call("identity")),
    Function(Call("chain", CLIP, Call("adamw", FALLING_RATE, weight_decay=0.1))),
    Function(
        Call("chain", Call("trace", 0.5), CLIP, Call("lamb", 0.1), Call("clip", 0.05)),
        complex=False,
    ),
    Function(Call("masked", Call("adam", 0.1), MASK)),
    Function(Call("masked", CLIP, matrices)),
    Function(Call("masked", Call("trace", 0.5), False)),
    Function(Call("per_leaf", CLIP), peer=clipped_one_by_one),
    Function(Call("per_leaf", Call("adamw", FALLING_RATE)), peer=Call("adamw", FALLING_RATE)),
    Refusal(Call("chain", CLIP, 0.1), "argument 1 of chain must be a transformation"),
]
