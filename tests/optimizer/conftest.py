import pytest


@pytest.fixture(params=[False, True], ids=["eager", "fused"])
def fused(request):
    """The `fused` option. `True` raises rather than fall back, so both paths are really taken."""
    return request.param
