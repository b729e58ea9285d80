import jax
import pytest


@pytest.fixture
def exact():
    """float64."""
    with jax.enable_x64():
        yield
