"""What PyTorch keeps privately about a model under `fully_shard` (FSDP2).

Its hooks gather weights in a way that cannot be differentiated twice, and need all ranks to run
the same layers. So camber goes round them, and leaves their state as it is.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from camber.autograd.modules import own_parameters
from camber.base.errors import CamberError

_HOME = "torch.distributed.fsdp"


def is_dtensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def _instances(modules: Sequence[nn.Module], name: str) -> list[Any]:
    kind = getattr(sys.modules.get(_HOME), name, ())
    return [module for module in modules if isinstance(module, kind)]


def _refusal(sharding: str) -> CamberError:
    return CamberError(
        f"The model is sharded by {sharding}, which camber does not support. Use fully_shard "
        "(FSDP2) alone, or a plain model with `group`."
    )


def reshard(modules: Sequence[nn.Module]) -> None:
    """Gives the modules their shards back, as a forward pass may leave them whole weights."""
    for unit in _instances(modules, "FSDPModule"):
        unit.reshard()


def find_mesh(model: nn.Module) -> Any:
    """The mesh of a model under `fully_shard`, or `None`. Other kinds of sharding are refused.

    Afterwards the model holds its shards.
    """
    modules = list(model.modules())
    if _instances(modules, "FullyShardedDataParallel"):
        raise _refusal("FullyShardedDataParallel (FSDP1)")
    reshard(modules)
    managed = policy_dtypes(modules)
    sharded = [p for module in modules for p in own_parameters(module).values() if is_dtensor(p)]
    for parameter in sharded:
        *outer, inner = (type(placement).__name__ for placement in parameter.placements)
        if id(parameter) not in managed or inner != "Shard" or outer not in ([], ["Replicate"]):
            raise _refusal("tensor parallelism (DTensor)")
        if parameter.device_mesh != sharded[0].device_mesh:
            raise _refusal("several meshes, as under expert parallelism")
    return sharded[0].device_mesh if sharded else None


def policy_dtypes(modules: Sequence[nn.Module]) -> dict[int, torch.dtype | None]:
    """For each sharded parameter, by `id`, the type that its mixed-precision policy casts it to."""
    found = {}
    for state in (unit._get_fsdp_state() for unit in _instances(modules, "FSDPModule")):
        # Up to PyTorch 2.11, a unit had one group of parameters.
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        for managed in (own for group in filter(None, groups) for own in group.fsdp_params):
            is_cast = managed.sharded_param.is_floating_point()
            found[id(managed.sharded_param)] = state._mp_policy.param_dtype if is_cast else None
    return found


def _cast(dtype: torch.dtype | None, tree: Any) -> Any:
    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    return tree if dtype is None else torch.distributed.utils._apply_to_tensors(cast, tree)


def _before_forward(policy: Any, module: nn.Module, *arguments: Any) -> Any:
    return _cast(policy.param_dtype if policy.cast_forward_inputs else None, arguments)


def _after_forward(policy: Any, module: nn.Module, args: Any, output: Any) -> Any:
    return _cast(policy.output_dtype, output)


@contextmanager
def bypassed(modules: Sequence[nn.Module], stand_ins: dict[int, Tensor]) -> Iterator[None]:
    """The modules run on `stand_ins` for their parameters, by `id`. FSDP's hooks only cast."""
    with ExitStack() as stack:

        def replace(table: dict[Any, Any], key: Any, value: Any) -> None:
            stack.callback(table.__setitem__, key, table[key])
            table[key] = value

        for table in map(own_parameters, modules):
            for name, parameter in table.items():
                if id(parameter) in stand_ins:
                    replace(table, name, stand_ins[id(parameter)])
        for unit in _instances(modules, "FSDPModule"):
            policy = unit._get_fsdp_state()._mp_policy
            tables = (
                (unit._forward_pre_hooks, _before_forward),
                (unit._forward_hooks, _after_forward),
            )
            for table, ours in tables:
                for key, hook in table.items():
                    if getattr(hook, "__module__", "").startswith(_HOME):
                        replace(table, key, partial(ours, policy))
        yield
