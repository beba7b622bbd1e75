"""The ranks, a problem with other gradients on each, and the one process that they must equal."""

import contextlib

import numpy as np
import pytest
from mpi4py import MPI

import optimcore as oc

COMM = MPI.COMM_WORLD
RANK, SIZE = COMM.rank, COMM.size
LAST = SIZE - 1
SHAPES = {"weight": (7, 11), "bias": (11,), "gain": (), "empty": (0, 3), "table": (3, 4, 5)}


def random_tree(seed, dtype="float64", shapes=SHAPES):
    rng = np.random.default_rng(seed)
    return {name: np.array(rng.standard_normal(shape), dtype) for name, shape in shapes.items()}


def parameters(dtype="float64", rank=RANK, shapes=SHAPES):
    return random_tree([0, rank], dtype, shapes)


def gradients(call, dtype="float64", rank=RANK, shapes=SHAPES):
    return random_tree([1, call, rank], dtype, shapes)


def mean_over_ranks(grads):
    """The mean of each rank's tree, in float64, with `None` only where all have it."""
    everyone, mean = COMM.allgather(grads), {}
    for name in grads:
        given = [np.asarray(own[name], "float64") for own in everyone if own[name] is not None]
        mean[name] = np.array(sum(given) / SIZE) if given else None
    return mean


class Pair:
    """An optimizer on the ranks, and one in a single process that sees their mean gradient."""

    def __init__(self, make, spread, dtype="float64", shapes=SHAPES, **options):
        self.dtype, self.shapes, self.calls = dtype, shapes, 0
        self.params, self.expected = parameters(dtype, RANK, shapes), parameters(dtype, 0, shapes)
        self.optimizer = make(self.params, **spread, **options)
        self.alone = make(self.expected, **options)

    def gradients(self):
        self.calls += 1
        return gradients(self.calls, self.dtype, RANK, self.shapes)

    def step(self, grads=None, times=1):
        for _ in range(times):
            own = grads or self.gradients()
            self.optimizer.step(own)
            self.alone.step(mean_over_ranks(own))

    def check(self):
        assert_close(self.params, self.expected, self.dtype)
        assert_same_on_all_ranks(self.params)
        assert self.optimizer.steps == self.alone.steps


def adam(params, **options):
    return oc.AdamW(params, lr=0.05, **options)


def assert_close(actual, expected, dtype="float64"):
    # In 16 bits, a weight whose float32 value differs in its last bit may round the other way.
    tolerance = {"float64": 1e-12, "float32": 1e-5, "float16": 2**-10, "bfloat16": 2**-7}[dtype]
    for ours, theirs in zip(oc.tree.leaves(actual), oc.tree.leaves(expected), strict=True):
        ours, theirs = np.asarray(ours, "float64"), np.asarray(theirs, "float64")
        np.testing.assert_allclose(
            ours, theirs, rtol=tolerance, atol=min(tolerance, 1e-5), strict=True, equal_nan=False
        )


def bits(tree):
    return [np.asarray(leaf).tobytes() for leaf in oc.tree.leaves(tree)]


def assert_same_on_all_ranks(tree):
    first, *others = COMM.allgather(bits(tree))
    assert all(other == first for other in others)


@contextlib.contextmanager
def refused(optimizer, params, match, kind=(ValueError, TypeError)):
    """The block raises on this rank, and changes nothing."""
    before = bits((params, optimizer.state_dict()))
    with pytest.raises(kind, match=match):
        yield
    assert bits((params, optimizer.state_dict())) == before


class Recording:
    """A communicator that notes the bytes of each message."""

    def __init__(self):
        self.calls = []

    def __getattr__(self, name):
        def method(*args):
            buffers = [arg[0] if type(arg) is list else arg for arg in args]
            if name not in ("Get_rank", "Get_size", "Is_inter"):
                sizes = [x.nbytes for x in buffers if isinstance(x, np.ndarray)]
                self.calls.append((name, max(sizes, default=0), args))
            return getattr(COMM, name)(*args)

        getattr(COMM, name)
        return method

    def bytes_sent(self):
        """To other ranks, in the large messages."""
        counts = [args[0][1] for name, _, args in self.calls if name == "Alltoallv"]
        return sum(sum(to_each) - to_each[RANK] for to_each in counts)
