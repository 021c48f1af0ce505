"""Choosing the parameters that derivatives are taken in."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from functools import partial
from itertools import islice
from typing import Any

from torch import Tensor, nn

from camber.autograd.fsdp import find_mesh
from camber.base.errors import CamberError, InvalidArgument
from camber.linalg.layout import Layout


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


def require_whole(model: nn.Module, what: str) -> None:
    """A sharded model runs on other tensors than its parameters, which would all look unused."""
    if find_mesh(model) is not None:
        raise CamberError(
            f"{what} does not support a model that is sharded by fully_shard (FSDP2). Load its "
            "full state dict into a plain model, and spread the data over the ranks with `group`."
        )


def choose(model: nn.Module, selector: Any) -> Layout:
    """The layout of the parameters that `params=selector` stands for."""
    named: dict[str, Tensor] = dict(model.named_parameters())
    for name, tensor in (*named.items(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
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
    require_whole(model, what)
    devices = {parameter.device for parameter in (*islice(model.parameters(), 1), *chosen)}
    if len(devices) > 1:
        raise CamberError(
            f"{what} needs the model on one device, and it is on {sorted(map(str, devices))}. Move "
            "it. The curvature operators and `collect`, but for KFRA, take it as it is."
        )
