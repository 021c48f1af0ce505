"""Running the user's model without leaving a trace on it."""

import random
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

Buffers = list[tuple[nn.Module, str, Tensor]]
"""Values of buffers, each with its module and its name there."""

_REGISTRIES = ("_parameters", "_buffers", "_modules")


@lru_cache(maxsize=256)
def mix_seed(*parts: int) -> int:
    """One 32-bit seed from several integers. PyTorch's CPU generator reads no more bits."""
    return int(np.random.SeedSequence([part % 2**64 for part in parts]).generate_state(1)[0])


@cache
def _is_accelerator(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def _accelerators(devices: Iterable[torch.device]) -> Iterator[torch.device]:
    return filter(_is_accelerator, devices)


def _torch_states(devices: Iterable[torch.device]) -> list[Tensor]:
    others = (torch.get_device_module(d).get_rng_state(d) for d in _accelerators(devices))
    return [torch.get_rng_state(), *others]


def reseed(devices: Iterable[torch.device], seed: int) -> None:
    """Seeds the global generators of PyTorch, NumPy and Python."""
    torch.default_generator.manual_seed(seed)
    for device in _accelerators(devices):
        seeded = torch.Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device).set_rng_state(seeded, device)
    np.random.seed(seed)
    random.seed(seed)


def has_drawn(devices: Sequence[torch.device], seed: int) -> bool:
    """Whether a number was drawn since `reseed`. It moves the generators itself."""
    # One seed gives each kind of NumPy generator other numbers.
    numpy_kind: Any = type(np.random.get_bit_generator())  # type: ignore[attr-defined]
    return _glimpse(devices) != _glimpse_after_reseed(tuple(devices), seed, numpy_kind)


def _glimpse(devices: Iterable[torch.device]) -> tuple[Any, ...]:
    states = [state.numpy().tobytes() for state in _torch_states(devices)]
    return *states, np.random.random(), random.random()


@lru_cache(maxsize=64)
def _glimpse_after_reseed(
    devices: tuple[torch.device, ...], seed: int, numpy_kind: type
) -> tuple[Any, ...]:
    reseed(devices, seed)
    return _glimpse(devices)


@contextmanager
def private_randomness(devices: Sequence[torch.device], seed: int | None) -> Iterator[None]:
    """Draw from `seed`, and leave the global generators as they were."""
    (host, *others), python = _torch_states(devices), random.getstate()
    numpy: Any = np.random.get_state(legacy=False)
    if "key" in numpy["state"]:  # NumPy reads an array back ten times slower than a list
        numpy["state"]["key"] = numpy["state"]["key"].tolist()
    try:
        if seed is not None:
            reseed(devices, seed)
        yield
    finally:
        torch.set_rng_state(host)
        for device, state in zip(_accelerators(devices), others, strict=True):
            torch.get_device_module(device).set_rng_state(state, device)
        np.random.set_state(numpy)
        random.setstate(python)


def recording_gradients() -> AbstractContextManager[Any]:
    """Undo a surrounding `no_grad` or `inference_mode`."""
    if torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
        return nullcontext()
    return torch.inference_mode(False)  # which also enables gradients


@contextmanager
def isolated(root: nn.Module, seed: int | None = None) -> Iterator[None]:
    """Run a module with gradients, and leave it and the random state as they were."""
    modules, devices = list(root.modules()), list({p.device for p in root.parameters()})
    with recording_gradients(), private_randomness(devices, seed), restored(modules):
        yield


@contextmanager
def restored(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Run modules on copies of their buffers, and restore their attributes afterwards.

    Copies, and not a restore in place, keep the tensors that a graph has saved valid.
    """
    with ExitStack() as stack:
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
