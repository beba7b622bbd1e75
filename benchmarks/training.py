"""Whole training steps of a 784-256-128-10 MLP at batch 32, with BLAS's threads running."""

import numpy as np

import optimcore as oc
from benchmarks.contestants import ADAMW, LR, NumPyLoop
from benchmarks.measurement import cost, named, speed_up
from benchmarks.workloads import WORKLOADS

_rng = np.random.default_rng(0)
BATCHES = [
    (_rng.standard_normal((32, 784), np.float32), _rng.integers(10, size=32)) for _ in range(64)
]


def start():
    return [w / np.float32(np.sqrt(len(w))) for w in WORKLOADS["mlp"].weights()]


class Training:
    """`train(x, labels)` takes a whole step."""

    def __init__(self, name, train):
        self.name, self.train, self.count = name, train, 0

    def next_gradients(self):
        self.count += 1
        # New labels each time round, so that the gradients never decay to subnormal numbers.
        x, labels = BATCHES[self.count % len(BATCHES)]
        self.batch = x, np.roll(labels, self.count // len(BATCHES))

    def step(self):
        self.train(*self.batch)


def gradients(params, x, labels):
    inputs = [x]
    for w, b in zip(params[:-2:2], params[1:-2:2], strict=True):
        inputs.append(np.maximum(inputs[-1] @ w + b, 0))
    logits = inputs[-1] @ params[-2] + params[-1]
    error = np.exp(logits - logits.max(axis=1, keepdims=True))
    error /= error.sum(axis=1, keepdims=True)
    error[np.arange(len(x)), labels] -= 1
    error /= len(x)
    grads = []
    for layer in reversed(range(len(inputs))):
        grads[:0] = inputs[layer].T @ error, error.sum(axis=0)
        if layer:
            error = (error @ params[2 * layer].T) * (inputs[layer] > 0)
    return grads


def in_numpy():
    params, loop = start(), NumPyLoop(start(), [[]])
    optimizer = oc.AdamW(params, **ADAMW, fused=True)

    def by_hand(x, labels):
        loop.grads = gradients(loop.params, x, labels)
        loop.step()

    ours = Training("optimcore", lambda *batch: optimizer.step(gradients(params, *batch)))
    return ours, Training("NumPy loop", by_hand)


class BackwardPassAfter(Training):
    """Only the forward and backward passes are timed, each straight after an untimed step."""

    def __init__(self, threads):
        self.params, self.threads = start(), threads
        self.optimizer = oc.AdamW(self.params, **ADAMW, fused=True)
        super().__init__("optimcore", lambda *batch: gradients(self.params, *batch))

    def next_gradients(self):
        super().next_gradients()
        oc.set_num_threads(self.threads)
        self.optimizer.step(gradients(self.params, *self.batch))
        oc.set_num_threads(None)


def in_dezero():
    np.int = int  # DeZero 0.0.13 needs it to import.
    import dezero

    def training(name, make_update):
        model = dezero.models.MLP((256, 128, 10), activation=dezero.functions.relu)
        model(BATCHES[0][0])
        for layer, w in zip(model.layers, start()[::2], strict=True):
            layer.W.data = w  # It would otherwise be float64.
        update = make_update(model)

        def train(x, labels):
            model.cleargrads()
            dezero.functions.softmax_cross_entropy(model(x), labels).backward()
            update()

        return Training(name, train)

    ours = training("optimcore", lambda model: oc.Adam(model, lr=LR, fused=True).step)
    return ours, training("its Adam", lambda model: dezero.optimizers.Adam(LR).setup(model).update)


def in_autograd():
    import autograd
    import autograd.numpy as anp
    from autograd.misc.optimizers import adam

    def loss(params, x, labels):
        for w, b in zip(params[:-2:2], params[1:-2:2], strict=True):
            x = anp.maximum(x @ w + b, 0)
        logits = x @ params[-2] + params[-1]
        logits = logits - anp.max(logits, axis=1, keepdims=True)
        chosen = logits[np.arange(len(labels)), labels]
        return anp.mean(anp.log(anp.sum(anp.exp(logits), axis=1)) - chosen)

    # Its Adam owns the loop, so each of these is a run of 20 steps.
    grad, params = autograd.grad(loss), start()
    optimizer = oc.Adam(params, lr=LR, fused=True)

    def with_ours(*unused):
        for batch in BATCHES[:20]:
            optimizer.step(grad(params, *batch))

    def with_its_own(*unused):
        adam(lambda params, step: grad(params, *BATCHES[step]), start(), num_iters=20, step_size=LR)

    return Training("optimcore", with_ours), Training("its Adam", with_its_own)


def whole_steps(effort):
    for case, make, target in (
        ("A training step in NumPy", in_numpy, 1.5),
        ("A training step in DeZero", in_dezero, None),
        ("20 training steps in HIPS autograd", in_autograd, None),
    ):
        ours, peer = make()
        yield speed_up(case, ours, [peer], effort, at_least=target, same_weights=False)
    alone = named("with no workers", BackwardPassAfter(threads=1))
    case = "The matmuls after a threaded step"
    yield cost(case, BackwardPassAfter(threads=None), alone, effort, at_most=1.05)
