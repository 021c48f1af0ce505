import os
from contextlib import ExitStack
from importlib import import_module

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, settings

from tests.devices import tensors_on
from tests.versions import torchscript

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_xdist_setupnodes():
    """The workers share the cores. PyTorch, NumPy and the tests' subprocesses all read this."""
    os.environ["OMP_NUM_THREADS"] = "1"


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the tests' PyTorch tensors are")


def pytest_configure(config):
    stack = ExitStack()
    stack.enter_context(tensors_on(config.getoption("--device")))
    config.add_cleanup(stack.close)


@pytest.fixture(scope="session")
def device(pytestconfig):
    return torch.device(pytestconfig.getoption("--device"))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def _without_cudnn():
    """For a test that builds its own graph: cuDNN's RNNs use TF32 and have no second derivative."""
    with torch.backends.cudnn.flags(enabled=False):
        yield


@pytest.fixture
def mesh(monkeypatch):
    """A mesh of this one process."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.device_mesh.init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


@pytest.fixture
def curvlinops():
    torchscript()  # curvlinops does not import without it.
    return import_module("curvlinops")
