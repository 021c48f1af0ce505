import jax
import pytest

OPTIONS = "jax_enable_x64", "jax_disable_most_optimizations"


@pytest.fixture(autouse=True)
def _float64_and_quick_compilation():
    before = {name: jax.config.values[name] for name in OPTIONS}
    for name in OPTIONS:
        jax.config.update(name, True)
    yield
    for name, value in before.items():
        jax.config.update(name, value)


@pytest.fixture
def compilations():
    """A list that gets an entry each time that XLA compiles something."""
    _compilations.clear()
    return _compilations


def _record(event, duration, **details):
    if event.endswith("backend_compile_duration"):
        _compilations.append(event)


_compilations = []
jax.monitoring.register_event_duration_secs_listener(_record)
