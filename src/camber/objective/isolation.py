"""Running the user's model without leaving a trace on it."""

import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

_REGISTRIES = ("_parameters", "_buffers", "_modules")


def mix_seed(*parts: int) -> int:
    """One 32-bit seed from several integers. PyTorch's CPU generator reads no more bits."""
    return int(np.random.SeedSequence([part % 2**64 for part in parts]).generate_state(1)[0])


class RandomState:
    """A snapshot of the global generators of PyTorch, NumPy and Python."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self.accelerators = [device for device in devices if device.type not in ("cpu", "meta")]
        self.torch = [torch.get_rng_state()]
        self.torch += [torch.get_device_module(d).get_rng_state(d) for d in self.accelerators]
        self.numpy: Any = np.random.get_state()
        self.python = random.getstate()

    def restore(self) -> None:
        torch.set_rng_state(self.torch[0])
        for device, state in zip(self.accelerators, self.torch[1:], strict=True):
            torch.get_device_module(device).set_rng_state(state, device)
        np.random.set_state(self.numpy)
        random.setstate(self.python)

    def has_advanced(self) -> bool:
        now = RandomState(self.accelerators)
        return not (
            all(map(torch.equal, now.torch, self.torch))
            and now.python == self.python
            and all(map(np.array_equal, now.numpy[1:3], self.numpy[1:3]))
        )


@contextmanager
def private_randomness(devices: Iterable[torch.device], seed: int | None) -> Iterator[None]:
    """Draw from `seed`, and leave the global generators as they were."""
    state = RandomState(devices)
    try:
        if seed is not None:
            torch.default_generator.manual_seed(seed)
            for device in state.accelerators:
                seeded = torch.Generator(device).manual_seed(seed).get_state()
                torch.get_device_module(device).set_rng_state(seeded, device)
            np.random.seed(seed)
            random.seed(seed)
        yield
    finally:
        state.restore()


@contextmanager
def recording_gradients() -> Iterator[None]:
    """Undo a surrounding `no_grad` or `inference_mode`."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


@contextmanager
def isolated(*roots: nn.Module, seed: int | None = None) -> Iterator[None]:
    """Run modules on copies of their buffers; restore their attributes and the random state.

    Copies, and not a restore in place, keep the tensors that a graph has saved valid.
    """
    modules = list({id(m): m for root in roots for m in root.modules()}.values())
    devices = {p.device for m in modules for p in m._parameters.values() if p is not None}
    with ExitStack() as stack:
        stack.enter_context(recording_gradients())
        stack.enter_context(private_randomness(devices, seed))
        stack.callback(_restore, [_snapshot(module) for module in modules])
        copies: dict[int, Tensor] = {}
        for module in modules:
            for name, buffer in list(module._buffers.items()):
                if buffer is not None:
                    if not isinstance(module._buffers, dict):  # TorchScript keeps them in C++
                        stack.callback(setattr, module, name, buffer)
                    module._buffers[name] = copies.setdefault(id(buffer), buffer.clone())
            for value in vars(module).values():
                if type(value) is torch.Generator:
                    stack.callback(value.set_state, value.get_state())
            if isinstance(module, DistributedDataParallel):  # its forward talks to other ranks
                vars(module)["forward"] = module.module
        if "torch._dynamo" in sys.modules:  # a compiled graph has no second derivative
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def _snapshot(module: nn.Module) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    attributes = vars(module)
    tables = [attributes, *(attributes.get(name) for name in _REGISTRIES)]
    return [(table, table.copy()) for table in tables if isinstance(table, dict)]


def _restore(snapshots: list[list[tuple[dict[str, Any], dict[str, Any]]]]) -> None:
    for snapshot in snapshots:
        for table, saved in snapshot:
            table.clear()
            table.update(saved)


@contextmanager
def replaced_values(values: Iterable[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Point tensors at other values for a while. Their own memory is not written."""
    saved = []
    try:
        for tensor, value in values:
            saved.append((tensor, tensor.data))
            tensor.data = value
        yield
    finally:
        for tensor, value in reversed(saved):
            tensor.data = value
