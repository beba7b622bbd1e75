"""Fit a small network to a sine wave on a GPU. The optimizer's code is the same as for NumPy."""

import sys

import numpy as np

import optimcore as oc

try:
    import cupy as cp

    cp.zeros(1).get()  # The import succeeds without a GPU.
except (ImportError, RuntimeError) as error:
    sys.exit(f"This example needs CuPy and an NVIDIA GPU; see docs/gpu.md.\n{error}")

POINTS, HIDDEN, STEPS = 64, 16, 200


def loss_and_gradients(params, x, y):
    """The mean squared error of one tanh layer. `x` and `y` are columns."""
    hidden = cp.tanh(x * params["w1"] + params["b1"])
    error = (hidden * params["w2"]).sum(axis=1, keepdims=True) + params["b2"] - y
    d_output = 2 * error / len(x)
    d_hidden = d_output * params["w2"] * (1 - hidden * hidden)
    grads = {
        "w1": (d_hidden * x).sum(axis=0),
        "b1": d_hidden.sum(axis=0),
        "w2": (d_output * hidden).sum(axis=0),
        "b2": d_output.sum(axis=0),
    }
    return (error * error).sum() / len(x), grads


def main():
    rng = np.random.default_rng(0)
    x = cp.asarray(rng.uniform(-3, 3, (POINTS, 1)).astype(np.float32))
    y = cp.sin(x)
    params = {
        "w1": cp.asarray(rng.standard_normal(HIDDEN, np.float32)),
        "b1": cp.asarray(rng.standard_normal(HIDDEN, np.float32)),
        "w2": cp.zeros(HIDDEN, np.float32),
        "b2": cp.zeros(1, np.float32),
    }
    opt = oc.AdamW(params, lr=oc.cosine_decay_schedule(0.05, STEPS), clip_norm=1.0, fused=True)

    for step in range(STEPS):
        loss, grads = loss_and_gradients(params, x, y)
        opt.step(grads)
        if step % 50 == 0:  # Reading the loss waits for the GPU; the step does not.
            print(f"step {step:3}: loss {float(loss):.5f}")

    print(opt.explain())
    print(f"final loss: {float(loss_and_gradients(params, x, y)[0]):.5f}")


if __name__ == "__main__":
    main()
