import jax
import pytest


@pytest.fixture
def jax_in_float64():
    with jax.enable_x64(True):
        yield
