from tests.rules.case import Call, Function, Refusal


def masked(inner, sign):
    """The peer's `inner`, with its updates masked by the formula."""

    def mask(u, g):
        keep = sign * u * g > 0
        return u * keep / max(int(keep.sum()) / keep.size, 1e-3) if keep.size else u

    def make(optax):
        tx = inner.make(optax)

        def update(grads, state, params):
            updates, state = tx.update(grads, state, params)
            return {name: mask(u, grads[name]) for name, u in updates.items()}, state

        return optax.GradientTransformation(tx.init, update)

    return make


def case(inner, sign, **keywords):
    return Function(Call("cautious", inner, **keywords), masked(inner, sign), complex=False)


CASES = [
    case(Call("scale_by_adam"), 1),
    case(Call("chain", Call("trace", 0.9), Call("scale", -0.1)), -1, negated=True),
    case(Call("adamw", 0.1, weight_decay=0.3), -1),
    Refusal(Call("cautious", Call("scale", -0.1)), "pass negated=True"),
    Refusal(Call("cautious", Call("adam", 0.1), negated="yes"), "negated"),
]
