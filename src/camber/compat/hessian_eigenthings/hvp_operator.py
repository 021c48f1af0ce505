"""The Hessian of a model's loss as an operator, and its top eigenpairs."""

from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from camber.autograd.second_order import recording_gradients, second_order_safe
from camber.autograd.tensors import summing_dtype
from camber.autograd.vjp import gradients
from camber.base.errors import CamberError, InvalidArgument, require_choice, require_count
from camber.base.float32 import in_full_float32
from camber.compat.hessian_eigenthings.lanczos import lanczos
from camber.compat.hessian_eigenthings.operator import Operator
from camber.compat.hessian_eigenthings.power_iter import deflated_power_iteration
from camber.curvature.hessian import Hessian
from camber.objective import batches
from camber.objective.losses.recognition import Recorder
from camber.objective.objective import Objective
from camber.objective.seeds import mix_seed
from camber.runtime.fingerprint import Fingerprint
from camber.runtime.passes import Pass, Passes
from camber.runtime.plan import Plan, autocast_dtype
from camber.runtime.runner import Attempt, Runner


class HVPOperator(Operator):
    """The Hessian in the trainable parameters, at the values that they have when it is applied.

    A subclass with a loss of its own overrides `prepare_grad`.

    Args:
        model: Any module. Its `.grad` and its buffers stay as they are.
        dataloader: Batches of `(inputs, targets)`.
        criterion: `(output, targets) -> scalar`.
        use_gpu: Move the model to a GPU, if there is one.
        fp16: Has no effect.
        full_dataset: Use all the data for each product: a mean as if it were one batch, and a
            sum divided by the number of batches. Otherwise each product takes the next batch.
        max_possible_gpu_samples: The most samples to run at once. It changes no result.
        max_samples: The same, under its earlier name.
    """

    def __init__(
        self,
        model: nn.Module,
        dataloader: Iterable[Any],
        criterion: Callable[[Any, Any], Tensor],
        use_gpu: bool = True,
        fp16: bool = False,
        full_dataset: bool = True,
        max_possible_gpu_samples: int = 256,
        *,
        max_samples: int | None = None,
    ) -> None:
        self.use_gpu, self.fp16 = use_gpu and torch.cuda.is_available(), fp16
        self.model = model.cuda() if self.use_gpu else model
        self._leaves = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if not self._leaves:
            raise InvalidArgument("No parameter of the model requires grad.")
        super().__init__(sum(leaf.numel() for leaf in self._leaves))
        self.dtype = summing_dtype(leaf.dtype for leaf in self._leaves)
        self.device = self._leaves[0].device
        self.dataloader, self.criterion, self.full_dataset = dataloader, criterion, full_dataset
        self.max_samples = max_possible_gpu_samples if max_samples is None else max_samples
        require_count("max_possible_gpu_samples", self.max_samples)
        self.grad_vec: Tensor | None = None
        self.dataloader_iter: Iterator[Any] = self._counted_batches()
        self._products = 0
        self._drawn = 0.0  # the weight of the batches that one gradient has taken
        self._kept: tuple[Hessian, Fingerprint, Any] | None = None

    @property
    def max_possible_gpu_samples(self) -> int:
        """`max_samples`."""
        return self.max_samples

    @max_possible_gpu_samples.setter
    def max_possible_gpu_samples(self, value: int) -> None:
        self.max_samples = value

    def zero_grad(self) -> None:
        """Sets each `.grad` to zero. `apply` needs no call of it, and makes none."""
        self.model.zero_grad(set_to_none=False)

    def prepare_grad(self) -> Tensor:
        """The (P,) gradient of the next batch's loss, with its graph. It is kept in `grad_vec`."""
        drawn = self._drawn
        objective = self._objective(self._next_batch(), single=True)
        data = Pass(Passes(objective, Plan.of(objective, "Gradient", order=2)))
        with data.passes.session():
            totals = [micro_batch.loss.total for micro_batch in data]
            data.counts.require_data()
            loss = torch.stack(totals).sum() * data.counts.scale
            self.grad_vec = _flat(gradients([loss], self._leaves, create_graph=True))
        self._drawn = drawn + 1 / data.counts.scale
        return self.grad_vec

    @in_full_float32
    def apply(self, vec: Tensor) -> Tensor:
        """The product with a (P,) vector: in float32, or in float64 for such a model."""
        vector = torch.as_tensor(vec, dtype=self.dtype, device=self.device).detach().flatten()
        self._products += 1
        if getattr(self.prepare_grad, "__func__", None) is not HVPOperator.prepare_grad:
            return self._by_own_gradient(vector)
        if not self.full_dataset:
            return Hessian(self._objective(self._next_batch(), single=True)) @ vector
        hessian = self._whole_hessian()
        product, counts = hessian @ vector, hessian._graphs.counts
        return product / self._batch_count() if counts.reduction == "sum" else product

    def _objective(self, data: Any, *, single: bool) -> Objective:
        return Objective(
            self.model,
            self.criterion,
            data,
            params=self._leaves,
            single_batch=single,
            micro_batch=self.max_samples,
            seed=self._products if single else 0,
        )

    def _whole_hessian(self) -> Hessian:
        """One matrix, for as long as the model and the settings stay the same."""
        settings = id(self.dataloader), self.criterion, self.max_samples
        if self._kept is not None and self._kept[2] == settings:
            with suppress(CamberError):
                self._kept[1].require_unchanged()
                return self._kept[0]
        hessian = Hessian(self._objective(self.dataloader, single=False))
        self._kept = hessian, Fingerprint(self.model), settings
        return hessian

    def _batch_count(self) -> int:
        if not isinstance(self.dataloader, Sized):
            raise CamberError("The dataloader has no length. Pass list(dataloader).")
        return len(self.dataloader)

    def _counted_batches(self) -> Iterator[Any]:
        for batch in self.dataloader:
            self._drawn += batches.count_samples(batch) or 1
            yield batch

    def _next_batch(self) -> Any:
        for _ in range(2):
            for batch in self.dataloader_iter:
                return batch
            self.dataloader_iter = self._counted_batches()
        raise CamberError("The dataloader gives no batch. If it is a generator, pass a list.")

    def _by_own_gradient(self, vector: Tensor) -> Tensor:
        """The products of a subclass's gradients, each weighted by what its mean divides by."""
        if self.full_dataset:
            self.dataloader_iter = self._counted_batches()
        total, weights = torch.zeros_like(vector), 0.0
        runner = Runner([self.model], {}, autocast_dtype(self.device), runs_once=True)
        for index in range(self._batch_count() if self.full_dataset else 1):
            recorder, self._drawn = Recorder(), 0

            def own_gradient(attempt: Attempt, recorder: Recorder = recorder) -> Tensor:
                attempt.overrides |= recorder.overrides()
                return self.prepare_grad()

            with recording_gradients():
                seed = mix_seed(index, 0 if self.full_dataset else self._products)
                slope = runner.run(own_gradient, seed, 2).result
            weight = _weight(recorder, self._drawn)
            total, weights = total + weight * self._derivative(slope, vector), weights + weight
        if not weights:
            raise CamberError("The dataloader gives no batch with a target that counts.")
        return total / weights

    def _derivative(self, slope: Any, vector: Tensor) -> Tensor:
        if not isinstance(slope, Tensor) or slope.numel() != self.size or not slope.requires_grad:
            raise CamberError(
                f"prepare_grad must return the {self.size:,} entries of the gradient as one tensor "
                "with a graph. Take it with torch.autograd.grad(..., create_graph=True)."
            )
        with second_order_safe(slope, variables=self._leaves):
            return _flat(gradients([slope], self._leaves, [vector.view_as(slope).to(slope)]))


def _flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _weight(recorder: Recorder, drawn: float) -> float:
    """What a known mean divided by, one for a known sum, or else the weight of what was drawn."""
    losses = [loss for _, loss, _ in recorder.calls]
    if losses and all(loss.reduction == "sum" for loss in losses):
        return 1
    return sum(loss.weight for loss in losses) if losses else drawn or 1


def compute_hessian_eigenthings(
    model: nn.Module,
    dataloader: Iterable[Any],
    loss: Callable[[Any, Any], Tensor],
    num_eigenthings: int = 10,
    full_dataset: bool = True,
    mode: str = "power_iter",
    use_gpu: bool = True,
    fp16: bool = False,
    max_possible_gpu_samples: int = 2**16,
    *,
    max_samples: int | None = None,
    **kwargs: Any,
) -> tuple[np.ndarray, np.ndarray]:
    """The Hessian's eigenpairs of largest magnitude.

    `mode="power_iter"` passes `kwargs` to `deflated_power_iteration`, whose values descend, and
    `mode="lanczos"` to `lanczos`, whose values ascend. The rest is as for `HVPOperator`.

    Returns:
        The (k,) values and the (k, P) vectors, in the order of `model.parameters()`.
    """
    require_choice("mode", mode, ("power_iter", "lanczos"))
    limit = max_possible_gpu_samples if max_samples is None else max_samples
    operator = HVPOperator(model, dataloader, loss, use_gpu, fp16, full_dataset, limit)
    solver = lanczos if mode == "lanczos" else deflated_power_iteration
    return solver(operator, num_eigenthings, use_gpu=use_gpu, fp16=fp16, **kwargs)
