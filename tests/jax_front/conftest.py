import jax
import pytest


@pytest.fixture(autouse=True)
def _float64_and_quick_compilation():
    jax.config.update("jax_disable_most_optimizations", True)
    with jax.enable_x64():
        yield
    jax.config.update("jax_disable_most_optimizations", False)
