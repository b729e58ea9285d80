import jax
import pytest


@pytest.fixture
def exact():
    """float64, and no silent promotion."""
    with (
        jax.enable_x64(),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        yield
