from tests.rules.case import Call, Function, Refusal
from tests.rules.problem import FALLING_RATE


def loss(params, grads, step):
    """Losses that reach the largest rate, and fall below the bound."""
    return {"value": (4.0, 0.3, 9.0, 0.05)[step % 4]}


def without_negative_curvature(steps, **arguments):
    call = Call("scale_by_lbfgs", **arguments)

    def peer(optax):
        """Random gradients give pairs of negative curvature, which optax would keep."""
        tx, tree = call.make(optax), optax.tree

        def update(grads, state, params):
            s, y = tree.sub(params, state.params), tree.sub(grads, state.updates)
            updates, new = tx.update(grads, state, params)
            if state.count == 0 or tree.vdot(s, y).real > 0:
                return updates, new
            new = new._replace(weights_memory=new.weights_memory.clip(0))
            gamma = tree.norm(s) / tree.norm(y) if arguments.get("scale_init_precond", True) else 1
            memory = new.diff_params_memory, new.diff_updates_memory, new.weights_memory
            oldest = state.count % len(new.weights_memory)
            return optax._src.transform._precondition_by_lbfgs(grads, *memory, gamma, oldest), new

        return optax.GradientTransformation(tx.init, update)

    return Function(call, peer, steps)


UNUSUAL = {"f_min": 0.2, "max_learning_rate": 0.5, "eps": 1e-2}

CASES = [
    without_negative_curvature(steps=4),
    without_negative_curvature(steps=5, memory_size=2, scale_init_precond=False),
    Function(Call("scale_by_polyak"), extra=loss),
    Function(Call("scale_by_polyak", **UNUSUAL), extra=loss),
    Function(Call("polyak_sgd"), extra=loss),
    Function(Call("polyak_sgd", **UNUSUAL, scaling=FALLING_RATE, variant="sps+"), extra=loss),
    Refusal(Call("polyak_sgd", variant="plus"), "variant must be 'sps' or"),
    Refusal(Call("lbfgs", memory_size=0), "memory_size must be a whole number, 1 or more"),
    Refusal(Call("scale_by_zoom_linesearch", 0), "max_linesearch_steps must be"),
    Refusal(Call("scale_by_zoom_linesearch", 5, initial_guess_strategy="two"), "'keep' or 'one'"),
    Refusal(Call("scale_by_backtracking_linesearch", 5, decrease_factor=2), "decrease_factor must"),
    Refusal(Call("LBFGS", line_search_fn="wolfe"), "None or 'strong_wolfe'"),
    Refusal(Call("LBFGS", history_size=0), "history_size must be"),
    Refusal(Call("LBFGS", lr=-1.0), "lr must be"),
]

TESTED_ELSEWHERE = {
    "lbfgs": "test_linesearch.py",
    "scale_by_zoom_linesearch": "test_linesearch.py",
    "scale_by_backtracking_linesearch": "test_linesearch.py",
    "value_and_grad_from_state": "test_linesearch.py",
    "LBFGS": "test_lbfgs.py",
    "power_iteration": "test_linear_algebra.py",
    "matrix_inverse_pth_root": "test_linear_algebra.py",
    "nnls": "test_linear_algebra.py",
}
