import functools

from tests.rules.case import Call, Function, Refusal

ADAM = Call("adam", 0.1)
MOMENTUM = Call("sgd", 0.1, 0.5)


def _with_point_first(projection, args, point):
    return projection(point, *args)


class Onto(Call):
    """A projection, with all but the point bound."""

    def make(self, library):
        projection = getattr(library.projections, f"projection_{self.name}")
        return functools.partial(_with_point_first, projection, self.args)


def projected(rule, projection, **options):
    def peer(optax):
        tx, project = rule.make(optax), projection.make(optax)

        def update(grads, state, params):
            updates, state = tx.update(grads, state, params)
            return optax.tree.sub(project(optax.apply_updates(params, updates)), params), state

        return optax.GradientTransformation(tx.init, update)

    return Function(Call("projected", rule, projection), peer=peer, **options)


LOWER = {"weight": -0.5, "bias": 0.0, "gain": -2.0}
UPPER = {"weight": 0.7, "bias": 0.3, "gain": 2.0}
SORTING = {"complex": False, "missing": False}

CASES = [
    projected(MOMENTUM, Onto("simplex", 20.0), **SORTING),
    projected(ADAM, Onto("l1_ball", 30.0), **SORTING),
    projected(ADAM, Onto("box", LOWER, UPPER), complex=False),
    projected(MOMENTUM, Onto("l2_ball", 9.0), missing=False),
    Refusal(Call("projected", ADAM, 1.0), "projection must be a function of the parameters"),
    Refusal(Call("projected", 0.1, Onto("l2_ball")), "tx must be a transformation"),
]
