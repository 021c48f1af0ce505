"""What some of the supported versions of PyTorch lack."""

import pytest
import torch


def torchscript():
    """`torch.jit`. The test is skipped from here on if that can no longer script a model."""
    if not hasattr(torch.jit, "script"):
        pytest.skip("this PyTorch has no TorchScript")
    return torch.jit
