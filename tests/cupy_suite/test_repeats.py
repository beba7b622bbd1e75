"""A plan that is traced once for each kind of tensor, on device arrays."""

import pytest

import optimcore as oc
from tests.cupy_suite.device import cp
from tests.engine.test_repeats import EVEN, OPTIONS, check, own_class

FORMS = EVEN[:20]


def test_options_that_span_the_parameters():
    options = OPTIONS["skipping"] | OPTIONS["windows"] | OPTIONS["overrides"]
    check(oc.SGD, EVEN, xp=cp, **options)


def test_reductions_along_an_axis():
    check(own_class(lambda g, count: g - g.mean(axis=0)), FORMS, xp=cp)


def test_guards_on_each_members_own_values():
    with pytest.raises(ValueError, match="the gradient of 'p19' holds a NaN"):
        check(own_class(lambda g, count: g / (count + 1)), FORMS, xp=cp, poison=float("nan"))
