"""DeZero made importable, and a run that the tests start under several hash seeds."""

import json
import sys

import numpy as np
import pytest

import optimcore as oc

with pytest.MonkeyPatch.context() as patch:
    patch.setattr(np, "int", int, raising=False)
    # It would import CuPy, which only the CuPy suite's own process may do.
    patch.setitem(sys.modules, "cupy", None)
    import dezero

X = np.random.default_rng(100).normal(size=(8, 3))
Y = X @ np.random.default_rng(101).normal(size=(3, 3)) / 2


def main(steps, save_to, load_from=None):
    np.random.seed(1 if load_from else 0)
    model = dezero.models.MLP((3, 3, 3), activation=dezero.functions.tanh)
    optimizer = oc.Adam(model, lr=0.05, clip_norm=0.5, fused=True)
    if load_from:
        oc.load(load_from, optimizer)
    for _ in range(int(steps)):
        dezero.functions.mean_squared_error(model(X), Y).backward()
        optimizer.step()
        optimizer.zero_grad()
    oc.save(save_to, optimizer)
    parameters = [p for layer in model.layers for p in (layer.W, layer.b)]
    order = [list(map(id, parameters)).index(id(p)) for p in model.params()]
    return {"order": order, "values": [p.data.tolist() for p in parameters]}


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
