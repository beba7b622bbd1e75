from tests.rules.case import Call, Function, Refusal
from tests.rules.problem import SHAPES

NO_SCALAR = {"weight": (7, 11), "bias": (11,)}


def norms_one_by_one(optax):
    rules = dict.fromkeys(SHAPES, optax.clip_by_global_norm(2.0))
    return optax.partition(rules, {name: name for name in SHAPES})


CASES = [
    Function(Call("clip", max_delta=0.4), complex=False),
    Function(Call("clip_by_global_norm", max_norm=2.0)),
    Function(Call("clip_by_global_norm", max_norm=float("inf"))),
    Function(Call("clip_by_block_norm", max_norm=2.0), peer=norms_one_by_one),
    Function(Call("clip_by_block_rms", threshold=0.7)),
    Function(Call("adaptive_grad_clip", clipping=0.4)),
    Function(Call("adaptive_grad_clip", clipping=0.2, eps=3.0, axis=-1), shapes=NO_SCALAR),
    Refusal(Call("clip_by_global_norm", 0), "max_norm must be a number above 0"),
]
