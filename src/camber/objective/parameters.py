"""Choosing parameters, exposing them to autograd, and noticing when they change."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import lru_cache, partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from camber.base.errors import CamberError, InvalidArgument
from camber.base.float32 import at_full_precision
from camber.linalg.layout import Layout
from camber.objective.precision import agree, noise_like, rounding, widened


def _resolve(model: nn.Module, selector: Any) -> list[str] | None:
    """The names for a module, a tensor, a module's name or the second name of a tied weight."""
    if isinstance(selector, str):
        chosen: list[Tensor] = [
            parameter
            for name, parameter in model.named_parameters(remove_duplicate=False)
            if fnmatchcase(name, selector) or name.startswith(f"{selector}.")
        ]
    elif isinstance(selector, nn.Module | Tensor):
        chosen = [selector] if isinstance(selector, Tensor) else list(selector.parameters())
    else:
        return None
    wanted = set(map(id, chosen))
    return [name for name, parameter in model.named_parameters() if id(parameter) in wanted]


def choose(model: nn.Module, selector: Any) -> Layout:
    """The layout of the parameters that `params=selector` stands for."""
    named: dict[str, Tensor] = dict(model.named_parameters())
    for name, parameter in named.items():
        if nn.parameter.is_lazy(parameter):
            raise CamberError(f"{name} is not initialised. Run the model once first.")
    if selector is None:
        named = {name: parameter for name, parameter in named.items() if parameter.requires_grad}
        if not named:
            raise InvalidArgument("No parameter of the model requires grad. Name some in `params`.")
    layout = Layout({name: p.shape for name, p in named.items()}, partial(_resolve, model))
    return layout if selector is None else layout.select(selector)


def look_up(named: Mapping[str, Tensor], layout: Layout) -> dict[str, Tensor]:
    """Those of the model's present parameters that the layout names."""
    for name, shape in layout.shapes.items():
        parameter = named.get(name)
        if parameter is None or parameter.shape != shape:
            raise CamberError(f"The model's {name} was removed or resized. Build a new Objective.")
        if not parameter.is_floating_point():
            raise CamberError(f"{name} is {parameter.dtype}, not real. Leave it out of `params`.")
        if parameter.is_inference():
            raise CamberError(f"{name} was made in inference_mode. Build the model outside it.")
    return {name: named[name] for name in layout.shapes}


def require_one_device(model: nn.Module, chosen: Iterable[Tensor], what: str) -> None:
    """The `chosen` parameters must be where results are: with the model's first."""
    devices = {parameter.device for parameter in (*islice(model.parameters(), 1), *chosen)}
    if len(devices) > 1:
        raise CamberError(
            f"{what} needs the model on one device, and it is on {sorted(map(str, devices))}. Move "
            "it. The curvature operators and `collect`, but for KFRA, take it as it is."
        )


@contextmanager
def exposed(everything: Iterable[Tensor], chosen: dict[str, Tensor]) -> Iterator[None]:
    """Only the chosen parameters require grad, with `.grad` and gradient hooks put aside."""
    wanted = set(map(id, chosen.values()))
    saved: list[Any] = [
        (p, p.requires_grad, p.grad, dict(p._backward_hooks or {})) for p in everything
    ]
    try:
        for parameter, _, _, hooks in saved:
            parameter.requires_grad_(id(parameter) in wanted)
            parameter.grad = None
            if hooks:
                parameter._backward_hooks.clear()
        yield
        for name, parameter in chosen.items():
            if parameter.grad is not None:
                raise CamberError(
                    f"Code in the model calls backward() itself and wrote {name}.grad, so part of "
                    "the graph is hidden. Turn off custom checkpointing or reversible layers."
                )
    finally:
        for parameter, required, gradient, hooks in saved:
            parameter.requires_grad_(required)
            parameter.grad = gradient
            if hooks:
                parameter._backward_hooks.update(hooks)


@contextmanager
def guarded(named: dict[str, Any]) -> Iterator[None]:
    """Undoes, and refuses, a forward pass that assigns other values to a parameter's `.data`."""
    before = [parameter.data for parameter in named.values()]
    changed = []
    try:
        yield
    finally:
        for (name, parameter), values in zip(named.items(), before, strict=True):
            if parameter.data_ptr() != values.data_ptr():
                changed += [] if agree(values, parameter, rounding(values.dtype)) else [name]
                parameter.data = values
    if changed:
        raise CamberError(
            f"The model's forward pass overwrites {changed[0]}. Run the model once first, so that "
            "the constraint holds, or write it as a parametrization."
        )


@contextmanager
def frozen(leaves: list[Tensor]) -> Iterator[None]:
    """Builds no graph. Unlike `no_grad`, it lets a model take derivatives of its own."""
    required = [leaf.requires_grad for leaf in leaves]
    try:
        for leaf in leaves:
            leaf.requires_grad_(False)
        yield
    finally:
        for leaf, flag in zip(leaves, required, strict=True):
            leaf.requires_grad_(flag)


@lru_cache(maxsize=64)
def _probe(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    like = torch.empty(size, dtype=dtype, device=device)
    return noise_like(like, torch.Generator().manual_seed(0))


class Fingerprint:
    """A sketch of a model's state. It reads the values, as writes to `.data` bump no version."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.modes = [module.training for module in model.modules()]
        self.structure, self.copies, self.projections = self._sketch()

    @at_full_precision
    def _sketch(self) -> tuple[list[Any], list[Tensor], list[Tensor]]:
        state = [*self.model.parameters(), *self.model.buffers()]
        structure: list[Any] = [(t.shape, t.dtype, t.device) for t in state]
        structure += map(id, self.model.parameters())
        exact, projected = [], []
        with torch.no_grad():
            for tensor in state:
                tensor = tensor if tensor.layout == torch.strided else tensor.to_sparse().values()
                if tensor.ndim < 2 or tensor.numel() < 2**16 or not tensor.is_floating_point():
                    exact.append(tensor.flatten())
                else:
                    rows = widened(tensor.flatten(1))
                    projected.append(rows @ _probe(rows.shape[1], rows.dtype, rows.device))
            return structure, _joined(exact), projected

    def require_unchanged(self) -> None:
        if self.modes != [module.training for module in self.model.modules()]:
            raise CamberError(
                "The model changed between train() and eval() after this operator was built. "
                "Build the operator again."
            )
        structure, copies, projections = self._sketch()
        if not (
            structure == self.structure
            and _same(self.copies, copies, 0)
            # Another thread count may round a projection differently.
            and _same(self.projections, projections, 4)
        ):
            raise CamberError(
                "The model's parameters or buffers changed after this operator was built. An "
                "operator belongs to the values that it was built at: build it again."
            )


def _same(old: list[Tensor], new: list[Tensor], roundings: int) -> bool:
    return all(map(torch.equal, _joined(old), _joined(new))) or all(
        agree(a, b, roundings and roundings * torch.finfo(a.dtype).eps)
        for a, b in zip(old, new, strict=True)
    )


def _joined(vectors: list[Tensor]) -> list[Tensor]:
    """One for each type and device, as every comparison waits for an accelerator."""
    alike: dict[Any, list[Tensor]] = {}
    for vector in vectors:
        alike.setdefault((vector.dtype, vector.device), []).append(vector)
    return [torch.cat(group) for group in alike.values()]
