"""The objective: a model, a loss and data."""

import copy
from collections.abc import Callable
from numbers import Real
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from camber.autograd.fsdp import find_mesh
from camber.base.errors import InvalidArgument, require_choice, require_count
from camber.base.memory import free_bytes
from camber.objective import parameters
from camber.objective.data import Data
from camber.objective.seeds import fresh_seed
from camber.objective.sums import Summable


class Objective(Summable):
    """The loss of all the data, as if it were one batch.

    No result depends on how the data is batched, ordered or padded, except through random draws,
    samples that affect each other, and the batch averages of `KFRA` and `camber.hbp`. Building an
    objective runs nothing. No use of it, but an optimizer's step, changes the model, its buffers,
    its `.grad` or the random state.

    `a + b` and `c * a` are weighted sums of objectives on one model, each with its own data and
    loss. They serve operators, summed quantities, Kronecker factors and optimizers.

    Args:
        model: Any module, as it is.
        loss: A `torch.nn` loss or any function `(output, target) -> scalar`. With `None`, the
            model's own `.loss` serves, or what `forward` returns: a scalar, or a value per sample.
            If known losses make up that scalar, their inputs count as the output.
        data: One batch (a tuple, a mapping, a tensor, or a list of tensors), or any other iterable
            of batches. Samples lie along axis 0. Batches are moved to the model's device.
        forward: `(model, batch) -> (output, target)`. By default `(x, y)` gives `model(x), y`; a
            mapping is passed as keywords, less `labels`, which is the target; a PyTorch Geometric
            batch gives `model(batch), batch.y`; and a Hugging Face output stands for its logits.
        params: Names, glob patterns, modules or tensors. Default: all that require grad.
        penalty: `(model) -> scalar`, added once. It enters `Loss`, `Gradient`, `Hessian` and the
            summed `DiagHessian`, and nothing else.
        reduction: `"mean"` or `"sum"`, for a loss that camber does not know. Default: inferred,
            and checked on every batch.
        weight: `batch -> the count that such a loss's mean divides by`. Default: the samples.
        single_batch: Whether `data` is one batch, where its form does not tell.
        micro_batch: The most samples to run at once. A batch is split only where camber has proved
            that no result changes.
        memory: The bytes that camber may hold. Default: half of what is free at the first use.
        precision: With `"high"`, camber's own float32 products may round their operands to TF32,
            or to bfloat16 if the model computes in that. Sums stay in float32.
        coupled: What per-sample quantities do when samples affect each other: `"refuse"`, or
            `"approximate"`, which splits the gradient by row.
        seed: Fixes dropout masks, Monte-Carlo samples and a loader's shuffling. By default each
            new objective draws its own, in a sequence that `torch.manual_seed` fixes.
        group: A `torch.distributed` process group. Each rank brings its shard of the data. For
            a model under `fully_shard`, it is that of the model's mesh.
        progress: Whether to show bars. Default: on a terminal or in a notebook, after two seconds.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[[Any, Any], Tensor] | None = None,
        data: Any = None,
        *,
        forward: Callable[[Any, Any], Any] | None = None,
        params: Any = None,
        penalty: Callable[[Any], Tensor] | None = None,
        reduction: Literal["mean", "sum"] | None = None,
        weight: Callable[[Any], Any] | None = None,
        single_batch: bool | None = None,
        micro_batch: int | None = None,
        memory: float | None = None,
        precision: Literal["highest", "high"] = "highest",
        coupled: Literal["refuse", "approximate"] = "refuse",
        seed: int | None = None,
        group: Any = None,
        progress: bool | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InvalidArgument(f"model must be an nn.Module, not a {type(model).__name__}.")
        if data is None:
            raise InvalidArgument(
                "The data is missing. Pass Objective(model, loss, data), or "
                "Objective(model, data=data) for a model that returns its own loss."
            )
        if isinstance(loss, type):
            raise InvalidArgument(f"loss is a class. Pass an instance: {loss.__name__}().")
        functions = {"loss": loss, "forward": forward, "penalty": penalty, "weight": weight}
        for name, function in functions.items():
            if function is not None and not callable(function):
                raise InvalidArgument(f"{name} must be callable, not a {type(function).__name__}.")
        if memory is not None and not (isinstance(memory, Real) and 0 < memory < float("inf")):
            raise InvalidArgument(f"memory must be a positive number of bytes, not {memory!r}.")
        require_choice("reduction", reduction, (None, "mean", "sum"))
        require_choice("coupled", coupled, ("refuse", "approximate"))
        require_choice("precision", precision, ("highest", "high"))
        require_count("micro_batch", micro_batch, optional=True)
        self.model, self.loss, self.forward, self.penalty = model, loss, forward, penalty
        self.reduction, self.weight, self.micro_batch = reduction, weight, micro_batch
        self.precision, group = precision, _group_of(find_mesh(model), group)
        self.coupled, self.group, self.progress = coupled, group, progress
        self.seed, self.has_own_seed = fresh_seed() if seed is None else int(seed), seed is not None
        self.memory: int | None = None if memory is None else int(memory)
        self.data = Data(data, single_batch, forward is not None, is_shard=group is not None)
        self.layout = parameters.choose(model, params)
        self.is_training_step = False
        self._default_memory: int | None = None

    def __repr__(self) -> str:
        loss = getattr(self.loss, "__name__", type(self.loss).__name__)
        return f"<Objective: {type(self.model).__name__}, {loss}, {self.layout.size:,} parameters>"

    def budget(self, device: torch.device) -> int:
        """`memory`, or its default. That is fixed once, so that all jobs split batches alike."""
        if self.memory is None and self._default_memory is None:
            self._default_memory = free_bytes(device) // 2
        return self.memory or self._default_memory or 0


def _group_of(mesh: Any, given: Any) -> Any:
    if mesh is None:
        return given
    group = given or (mesh.get_group() if mesh.ndim == 1 else dist.group.WORLD)
    if sorted(dist.get_process_group_ranks(group)) != sorted(mesh.mesh.flatten().tolist()):
        raise InvalidArgument("For a sharded model, `group` must hold just the ranks of its mesh.")
    return group


def variant(objective: Objective, **changes: Any) -> Objective:
    """A copy of the objective with other values for some attributes."""
    changed = copy.copy(objective)
    vars(changed).update(changes)
    return changed
