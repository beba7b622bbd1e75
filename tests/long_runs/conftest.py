"""Tests marked `huge` need over 4 GB of memory, and run only with `pytest -m huge`."""

import pytest


def pytest_configure(config):
    config.addinivalue_line("markers", "huge: needs over 4 GB of memory; runs with -m huge")


def pytest_collection_modifyitems(config, items):
    if "huge" not in config.getoption("markexpr"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("huge")])
        items[:] = [item for item in items if not item.get_closest_marker("huge")]


@pytest.fixture(params=[False, True], ids=["eager", "fused"])
def fused(request):
    """The `fused` option. `True` raises rather than fall back, so both paths are really taken."""
    return request.param
