"""Fit a mixture of Gaussians to the petals of Fisher's irises: Adam first, and then L-BFGS-B.

Run it with `python examples/fit_model.py`, after `pip install ".[examples]"`.
"""

import numpy as np
from matplotlib.figure import Figure
from scipy.special import logsumexp, softmax
from sklearn.datasets import load_iris

import optimcore as oc

PETALS = load_iris().data[:, 2:]  # Length and width, in cm.
ADAM_STEPS = 100
OUTPUT = "fit_model.png"

# A component that shrinks onto one flower has an infinite likelihood. The bounds forbid that.
BOUNDS = oc.Bounds(
    lower={"logits": None, "components": {"mean": 0.0, "scale": 0.05, "correlation": -0.95}},
    upper={"logits": None, "components": {"mean": None, "scale": None, "correlation": 0.95}},
)


def log_densities(params, points):
    """Return the weighted log density of each point under each component, and its parts."""
    components = params["components"]
    r = components["correlation"]
    z = (points[:, None] - components["mean"]) / components["scale"]
    pull = (z - r[:, None] * z[..., ::-1]) / (1 - r**2)[:, None]
    log_area = np.log(2 * np.pi * components["scale"].prod(axis=1) * np.sqrt(1 - r**2))
    log_weights = params["logits"] - logsumexp(params["logits"])
    return log_weights - log_area - (z * pull).sum(axis=2) / 2, z, pull


def loss_and_grad(params):
    """Return the mean negative log likelihood, and its gradient as a tree."""
    logs, z, pull = log_densities(params, PETALS)
    scale, r = params["components"]["scale"], params["components"]["correlation"]
    shares = softmax(logs, axis=1) / len(PETALS)
    components = {
        "mean": -(shares[..., None] * pull).sum(axis=0) / scale,
        "scale": (shares[..., None] * (1 - z * pull)).sum(axis=0) / scale,
        "correlation": -(shares * (r / (1 - r**2) + pull.prod(axis=2))).sum(axis=0),
    }
    grads = {"logits": softmax(params["logits"]) - shares.sum(axis=0), "components": components}
    return -logsumexp(logs, axis=1).mean(), grads


def draw(rough, fine):
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    grid = np.stack(np.meshgrid(np.linspace(0.5, 7.5, 200), np.linspace(-0.2, 2.8, 200)), axis=2)
    logs = log_densities(fine.x, grid.reshape(-1, 2))[0]
    density = np.exp(logsumexp(logs, axis=1)).reshape(grid.shape[:2])
    left.contour(grid[..., 0], grid[..., 1], density, levels=np.geomspace(0.02, 2, 7))
    left.plot(*PETALS.T, "k.", markersize=4)
    left.set(title="The fitted density", xlabel="petal length (cm)", ylabel="petal width (cm)")
    right.semilogy(rough.history - fine.fun, label="Adam")
    right.semilogy(rough.nit + np.arange(fine.nit), fine.history[:-1] - fine.fun, label="L-BFGS-B")
    right.set(title="The loss above its final value", xlabel="iteration")
    right.legend()
    figure.savefig(OUTPUT, dpi=110)


def main():
    components = {
        "mean": np.quantile(PETALS, [0.1, 0.5, 0.9], axis=0),
        "scale": np.ones((3, 2)),
        "correlation": np.zeros(3),
    }
    start = {"logits": np.zeros(3), "components": components}
    print(oc.check_grad(loss_and_grad, start))

    problem = {"jac": True, "bounds": BOUNDS}
    rough = oc.minimize(
        loss_and_grad, start, method=oc.adam(0.02), options={"maxiter": ADAM_STEPS}, **problem
    )
    fine = oc.minimize(loss_and_grad, rough.x, **problem)
    for name, result in {"Adam": rough, "L-BFGS-B": fine}.items():
        print(f"{name}: loss {result.fun:.6f} after {result.nfev} evaluations. {result.message}")
    draw(rough, fine)
    print(f"Saved {OUTPUT}")


if __name__ == "__main__":
    main()
