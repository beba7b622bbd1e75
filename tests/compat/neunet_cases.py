"""The run that neunet and optimcore both make. This imports neither."""

import numpy as np

HYPERPARAMETERS = ("lr", "momentum", "betas", "eps", "alpha", "rho", "weight_decay")
LATER = dict(zip(HYPERPARAMETERS, (0.3, 0.5, (0.6, 0.7), 0.1, 0.8, 0.4, 0.2), strict=True))


class Parameter:
    """As neunet's: no name, no hash, and `==` by element."""

    __hash__ = None

    def __init__(self, data):
        self.data, self.grad, self.xp = data, None, np

    def __eq__(self, other):
        return self.data == other.data


def model():
    return [Parameter(np.linspace(-1, i, 4).reshape(2, 2)) for i in range(3)]


def backward(params, t):
    """Transposed gradients with a zero. The second comes late and then pauses; the last, never."""
    grads = np.sin(7.0 * t + 2 * np.arange(8)).reshape(2, 2, 2)
    grads[:, 0, 0] = 0
    params[0].grad = grads[0].T
    if t in (3, 4, 6):
        params[1].grad = grads[1].T


def observed(opt):
    """Return copies of the parameters, and of each attribute that the optimizer has."""
    names = [name for name in (*HYPERPARAMETERS, "m", "v", "t") if hasattr(opt, name)]
    found = {name: getattr(opt, name) for name in names} | {"data": [p.data for p in opt.params]}
    return {name: np.array(value).tolist() for name, value in found.items()}


def run(opt):
    """Take four steps as constructed, and three more after assigning every attribute."""
    seen = []
    for t in range(1, 8):
        if t == 5:
            for name in seen[0].keys() & LATER.keys():
                setattr(opt, name, LATER[name])
            if "m" in seen[0]:
                opt.m[0] = opt.m[0] / 2
            if "v" in seen[0]:
                opt.v = [v + 1 for v in opt.v]
            if "t" in seen[0]:
                opt.t = 2
            opt.params[0].data = opt.params[0].data.copy()
        backward(opt.params, t)
        opt.step()
        opt.zero_grad()
        if t in (4, 7):
            seen.append(observed(opt))
    return seen
