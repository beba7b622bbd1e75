"""Where arrays lie in memory, and what they share, never changes a result."""

import numpy as np
import pytest

import optimcore as oc
from tests.optimizer.helpers import CLASSES, assert_close, random, stateless

# Odd, and longer than any vector register, so that a kernel's main loop and its tail both run.
SHAPE = (19, 37)


def sliced(values):
    view = np.zeros([2 * length for length in values.shape], values.dtype)[1::2, ::2]
    view[...] = values
    return view


def unaligned(values):
    view = np.zeros(values.nbytes + 1, np.uint8)[1:].view(values.dtype).reshape(values.shape)
    view[...] = values
    return view


def read_only(values):
    copy = values.copy()
    copy.flags.writeable = False
    return copy


WRITABLE_LAYOUTS = {
    "transposed": np.asfortranarray,
    "sliced": sliced,
    "reversed": lambda values: values[::-1, ::-1].copy()[::-1, ::-1],
    "unaligned": unaligned,
    "byte-swapped": lambda values: values.astype(values.dtype.newbyteorder()),
}
LAYOUTS = WRITABLE_LAYOUTS | {
    "read-only": read_only,
    "one row repeated": lambda values: np.broadcast_to(values[0], values.shape),
    "one number repeated": lambda values: np.broadcast_to(values[0, 0], values.shape),
}


def contiguous(array):
    return np.array(array, np.float32, order="C")


def adamw(params, fused):
    return oc.AdamW(params, lr=0.1, clip_norm=1.0, fused=fused)


@pytest.mark.parametrize("first", [0, 1], ids=["from the first step", "after a plain step"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_gradient_in_any_layout_acts_as_its_copy(layout, first, fused):
    w, expected = random(*SHAPE), random(*SHAPE)
    opt, reference = adamw([w], fused), adamw([expected], fused=False)
    for step in range(4):
        grad = random(*SHAPE, seed=step + 1)
        if step % 2 == first:
            grad = LAYOUTS[layout](grad)
        reference.step([contiguous(grad)])
        opt.step([grad])
    assert_close(w, expected)


@pytest.mark.parametrize("same_layout", [False, True], ids=["plain gradient", "like gradient"])
@pytest.mark.parametrize("layout", WRITABLE_LAYOUTS)
def test_a_parameter_in_any_layout_is_updated_in_place(layout, same_layout, fused):
    w, expected = LAYOUTS[layout](random(*SHAPE)), random(*SHAPE)
    opt, reference = adamw([w], fused), adamw([expected], fused=False)
    for step in range(3):
        grad = random(*SHAPE, seed=step + 1)
        reference.step([grad])
        opt.step([LAYOUTS[layout](grad) if same_layout else grad])
    assert_close(w, expected)


@pytest.mark.parametrize("layout", WRITABLE_LAYOUTS)
def test_data_may_be_rebound_to_another_layout(layout, fused):
    w, expected = oc.Param(random(*SHAPE), grad=random(*SHAPE, seed=1)), random(*SHAPE)
    opt, reference = adamw([w], fused), adamw([expected], fused=False)
    for _ in range(2):
        opt.step()
        reference.step([w.grad])
        w.data = LAYOUTS[layout](w.data)
    assert_close(w.data, expected)


def test_the_gaps_of_a_sliced_parameter_are_not_written(fused):
    buffer = np.zeros((8, 40), np.float32)
    oc.SGD([buffer[::2, 3:36]], lr=1.0, fused=fused).step([np.ones((4, 33), np.float32)])
    expected = np.zeros_like(buffer)
    expected[::2, 3:36] = -1
    np.testing.assert_array_equal(buffer, expected)


ALIASES = {
    "itself": lambda a, b: [a, b],
    "each other": lambda a, b: [b, a],
    "one for both": lambda a, b: [a, a],
    "its transpose": lambda a, b: [a.T, b.T],
    "itself reversed": lambda a, b: [a[::-1], b[:, ::-1]],
    "its first row": lambda a, b: [np.broadcast_to(a[0], a.shape), np.broadcast_to(a[0], a.shape)],
}


@pytest.mark.parametrize("alias", ALIASES)
def test_parameters_as_gradients_act_as_their_copies(alias, fused):
    params = [random(37, 37, seed=seed) for seed in range(2)]
    expected = [p.copy() for p in params]
    opt = oc.SGD(params, lr=0.25, momentum=0.5, fused=fused)
    reference = oc.SGD(expected, lr=0.25, momentum=0.5, fused=False)
    for _ in range(3):
        opt.step(ALIASES[alias](*params))
        reference.step([contiguous(grad) for grad in ALIASES[alias](*expected)])
    assert_close(params, expected)


@pytest.mark.parametrize("shift", [-1, 1])
def test_a_gradient_that_partly_overlaps_its_parameter_acts_as_its_copy(shift, fused):
    buffer = random(102)
    w, grad = buffer[1:101], buffer[1 + shift : 101 + shift]
    opt = oc.SGD([w], lr=0.5, fused=fused)
    for _ in range(2):
        expected = w - 0.5 * grad
        opt.step([grad])
        assert_close(w, expected)


@pytest.mark.parametrize("kind", [kind for kind in CLASSES if kind is not oc.Momentum])
def test_the_gradient_is_never_written(kind, fused):
    w = oc.Param(random(*SHAPE), grad=random(*SHAPE, seed=1))
    grad = w.grad
    opt = kind([w], weight_decay=0.1, maximize=True, clip_value=0.5, clip_norm=1.0, fused=fused)
    opt.step()
    opt.step()
    assert w.grad is grad
    np.testing.assert_array_equal(grad, random(*SHAPE, seed=1))


def previous_gradient():
    """A rule whose state is the very gradient that it was given, and starts as the parameters."""
    return oc.GradientTransformation(lambda params: params, lambda g, last, params=None: (last, g))


@pytest.mark.parametrize(
    "make",
    [
        lambda params, fused: oc.SGD(params, lr=0.1, momentum=0.9, fused=fused),
        lambda params, fused: oc.Adam(params, betas=(0.0, 0.9), fused=fused),
        lambda params, fused: oc.Optimizer(params, previous_gradient(), fused=fused),
    ],
    ids=["SGD", "Adam", "own rule"],
)
def test_one_gradient_buffer_may_be_refilled_at_each_step(make, fused):
    w, expected, buffer = random(50), random(50), np.empty(50, np.float32)
    opt, reference = make([w], fused), make([expected], False)
    for step in range(3):
        buffer[...] = random(50, seed=step + 1)
        opt.step([buffer])
        reference.step([buffer.copy()])
    assert_close(w, expected)


def test_a_state_that_starts_as_the_parameters_is_a_copy_of_them(fused):
    w = random(50)
    opt = oc.Optimizer([w], previous_gradient(), fused=fused)
    opt.step([random(50, seed=1)])
    opt.step([random(50, seed=2)])
    assert_close(w, 2 * random(50) + random(50, seed=1))


def test_a_rule_may_return_the_gradient_itself(fused):
    w, grad = random(50), random(50, seed=1)
    oc.Optimizer([w], stateless(lambda g, p: g), fused=fused).step([grad])
    assert_close(w, random(50) + random(50, seed=1))
    np.testing.assert_array_equal(grad, random(50, seed=1))
