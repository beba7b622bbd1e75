"""Subclasses and hooks, written once for tf-keras and optimcore. Only `ops` differs."""

from tests.compat.keras_cases import run, values


def cases(keras, ops):
    """Return a function for each case, which makes its optimizer."""

    def squared(pairs):
        return [(g * ops.abs(g), v) for g, v in pairs]

    def shifted(pairs):
        return [(g + 0.25 * ops.read(v), v) for g, v in pairs]

    def warming(base):
        class Warming(base):
            def _decayed_lr(self, var_dtype):
                return super()._decayed_lr(var_dtype) * (ops.cast(self.iterations, var_dtype) + 1)

        return Warming

    def halving(base, *keys):
        class Halving(base):
            def _prepare_local(self, var_device, var_dtype, apply_state):
                super()._prepare_local(var_device, var_dtype, apply_state)
                for key in keys:
                    apply_state[(var_device, var_dtype)][key] *= 0.5

        return Halving

    class Staged(keras.SGD):
        def _transform_unaggregated_gradients(self, grads_and_vars):
            return shifted(grads_and_vars)

        def _aggregate_gradients(self, grads_and_vars):
            return squared(super()._aggregate_gradients(grads_and_vars))

        def _transform_gradients(self, grads_and_vars):
            return shifted(super()._transform_gradients(grads_and_vars))

    class Local(Staged):
        def apply_gradients(self, grads_and_vars):
            return super().apply_gradients(grads_and_vars, experimental_aggregate_gradients=False)

    class Unclipped(keras.SGD):
        def _transform_gradients(self, grads_and_vars):
            return squared(grads_and_vars)

    class Decaying(keras.Adam):
        def _prepare(self, var_list):
            return {**super()._prepare(var_list), "keep": 1 - 0.125 * len(var_list)}

        def _resource_apply_dense(self, grad, var, apply_state=None):
            ops.assign(var, ops.read(var) * apply_state["keep"])
            return super()._resource_apply_dense(grad, var, apply_state=apply_state)

    class Reading(keras.Adam):
        def _resource_apply_dense(self, grad, var, apply_state):
            local = apply_state[ops.key(var)]
            total = sum((i + 1) * local[key] for i, key in enumerate(sorted(local)))
            return ops.assign(var, ops.read(var) - total * grad)

    class Heavy(keras.Optimizer):
        def __init__(self, uses_state, **kwargs):
            super().__init__("Heavy", **kwargs)
            self._set_hyper("learning_rate", 0.25)
            self._set_hyper("decay", self._initial_decay)
            self._set_hyper("beta", 0.5)
            self.uses_state = uses_state

        def _create_slots(self, var_list):
            for var in var_list:
                self.add_slot(var, "m", "ones")

        def _prepare_local(self, var_device, var_dtype, apply_state):
            super()._prepare_local(var_device, var_dtype, apply_state)
            if "beta" in self._hyper:
                apply_state[(var_device, var_dtype)]["beta"] = self._get_hyper("beta", var_dtype)

        def _resource_apply_dense(self, grad, var, apply_state=None):
            state, key = apply_state if self.uses_state else {}, ops.key(var)
            local = state.get(key) or self._fallback_apply_state(*key)
            m = self.get_slot(var, "m")
            ops.assign(m, local["beta"] * m + grad)
            return ops.assign(var, ops.read(var) - local["lr_t"] * m)

    adam = ("lr_t", "beta_1_t", "beta_2_t", "beta_1_power", "beta_2_power", "epsilon")
    functions = {"gradient_aggregator": shifted, "gradient_transformers": [squared, shifted]}
    return {
        "rate_adam": lambda: warming(keras.Adam)(0.125, decay=0.5, amsgrad=True),
        "rate_sgd": lambda: warming(keras.SGD)(0.125, momentum=0.5),
        "rate_rmsprop": lambda: warming(keras.RMSprop)(0.125, centered=True),
        "local_adam": lambda: halving(keras.Adam, *adam)(0.125, epsilon=0.5),
        "local_sgd": lambda: halving(keras.SGD, "momentum")(0.125, 0.5),
        "local_sgd_without_slot": lambda: halving(keras.SGD, "momentum", "lr_t")(0.125),
        "local_rmsprop": lambda: halving(keras.RMSprop, "rho", "momentum", "epsilon")(
            0.125, momentum=0.5, epsilon=0.5
        ),
        "stages": lambda: Staged(0.125, clipvalue=0.5, global_clipnorm=1.0),
        "stages_local": lambda: Local(0.125, clipnorm=0.5),
        "unclipped": lambda: Unclipped(0.125, clipvalue=0.125),
        "functions": lambda: keras.Adam(0.125, epsilon=0.5, **functions),
        "prepare": lambda: Decaying(0.125),
        "coefficients": lambda: Reading(0.125),
        "own": lambda: Heavy(True, decay=0.5, clipvalue=0.5),
        "own_fallback": lambda: Heavy(False, **functions),
        "constraint_own": lambda: Heavy(True),
        "constraint_adam": lambda: keras.Adam(0.25, clipnorm=0.5),
    }


def train(name, optimizer, ops):
    """Return the variables after the run. In some cases, the first two have a constraint."""
    constraint = (lambda w: ops.abs(w) * 0.75) if name.startswith("constraint") else None
    variables = [ops.variable(x, constraint if i < 2 else None) for i, x in enumerate(values(0))]
    run(optimizer, variables, {}, ops.tensor)
    return variables
