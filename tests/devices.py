"""Runs the tests on another device: `pytest --device cuda`.

A default device would hide the very faults that are looked for, as camber's own tensors would land
there too. So only the tests' tensors are placed, with the values that they have on the CPU.
"""

import sys
from contextlib import nullcontext

import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

FACTORIES = {
    torch.arange, torch.as_tensor, torch.asarray, torch.empty, torch.eye, torch.full,
    torch.linspace, torch.logspace, torch.ones, torch.rand, torch.randint, torch.randn,
    torch.randperm, torch.tensor, torch.zeros,
}  # fmt: skip
_DRAWS = {
    nn.init.kaiming_uniform_, nn.init.normal_, nn.init.uniform_, torch.Tensor.normal_,
    torch.Tensor.uniform_, torch.rand_like, torch.randn_like,
}  # fmt: skip
_TO_NUMPY = {torch.Tensor.numpy, torch.Tensor.__array__}
_PLAIN = {  # CUDA's float64 kernels for these are right to seven digits only
    torch._weight_norm: lambda v, g, dim=0: g * v / torch.norm_except_dim(v, 2, dim),
    F.hardsigmoid: lambda x, inplace=False: (x / 6 + 0.5).clamp(0, 1),
}
_PLACE_THEIR_OWN = ("camber", "importlib", "tests.cli", "torch.distributed", "torch.utils.data")


def _called_by_a_test():
    frame = sys._getframe(2)
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name != "__torch_function__":
            if module.startswith(_PLACE_THEIR_OWN):
                return False
            if module.startswith(("tests", "__main__")):
                return True
        frame = frame.f_back
    return False


class _Placement(TorchFunctionMode):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func in FACTORIES and kwargs.get("device") is None and _called_by_a_test():
            requires_grad = kwargs.pop("requires_grad", False)
            made = func(*args, **kwargs).to(self.device)
            return made.requires_grad_() if requires_grad else made
        if func in _DRAWS and _called_by_a_test():
            tensor, *args = args or [kwargs.pop("tensor")]
            drawn = func(tensor.detach().cpu(), *args, **kwargs).to(tensor.device)
            in_place = func.__name__.endswith("_")
            return (tensor.detach().copy_(drawn), tensor)[1] if in_place else drawn
        if func in _TO_NUMPY and _called_by_a_test():
            return func(args[0].cpu(), *args[1:], **kwargs)
        return _PLAIN.get(func, func)(*args, **kwargs)


def tensors_on(device):
    return nullcontext() if torch.device(device).type == "cpu" else _Placement(device)
