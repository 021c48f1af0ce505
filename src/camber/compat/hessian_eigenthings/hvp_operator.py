"""The Hessian of a model's loss as an operator, and its top eigenpairs."""

from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import suppress
from functools import partial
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
from camber.runtime.isolation.runner import Attempt, Runner
from camber.runtime.passes import Pass, Passes
from camber.runtime.plan import Plan, autocast_dtype

_GRADIENT_HOOKS = ("prepare_grad", "_prepare_grad", "zero_grad", "_zero_grad")
_NO_BATCHES = "The dataloader gives no batch, or not as many as its length. Pass list(dataloader)."


class HVPOperator(Operator):
    """The Hessian in the trainable parameters, at the values that they have when it is applied.

    As in the original, `apply` calls `_apply_full` or `_apply_batch`, the first calls the second
    for each batch, and that calls `_zero_grad` and `_prepare_grad`. A subclass may override any of
    these, and the last two also under their earlier names, without the underscore.

    Args:
        model: Any module. Its `.grad` and its buffers stay as they are.
        dataloader: Batches of `(inputs, targets)`.
        criterion: `(output, targets) -> scalar`.
        use_gpu: Move the model to a GPU, if there is one.
        fp16: Has no effect.
        full_dataset: Use all the data for each product: a mean as if it were one batch, and any
            other criterion averaged over the batches. Otherwise each product takes the next batch.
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
        self._drawn = 0.0  # The weight of the batches that one gradient has taken.
        self._last_batch: Any = None
        self._kept: tuple[Callable[[Tensor], Tensor], Fingerprint, Any] | None = None
        self._mean: tuple[Any, bool] | None = None
        self._recorder = Recorder()
        self._seed: int | None = None  # The number of the batch, during `_apply_full`.

    @property
    def max_possible_gpu_samples(self) -> int:
        """`max_samples`."""
        return self.max_samples

    @max_possible_gpu_samples.setter
    def max_possible_gpu_samples(self, value: int) -> None:
        self.max_samples = value

    def zero_grad(self) -> None:
        """Sets each `.grad` to zero. `apply` needs that only for a subclass's own code."""
        self.model.zero_grad(set_to_none=False)

    def prepare_grad(self) -> Tensor:
        """The (P,) gradient of the next batch's loss, with its graph. It is kept in `grad_vec`."""
        drawn, objective = self._drawn, self._objective(self._next_batch(), self._batch_seed())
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
        return self._apply_full(vector) if self.full_dataset else self._apply_batch(vector)

    def _zero_grad(self) -> None:
        self.zero_grad()

    def _prepare_grad(self) -> Tensor:
        return self.prepare_grad()

    def _apply_batch(self, vec: Tensor) -> Tensor:
        """The product for the next batch."""
        if not self._overrides(*_GRADIENT_HOOKS):
            hessian = Hessian(self._objective(self._next_batch(), self._batch_seed()))
            product = hessian @ vec
            self._drawn = 1 / hessian._graphs.counts.scale
            return product
        zero_grad = self._zero_grad if self._overrides("zero_grad", "_zero_grad") else lambda: None
        zero_grad()
        gradient = self._isolated(self._prepare_grad)
        zero_grad()
        is_whole = isinstance(gradient, Tensor) and gradient.numel() == self.size
        if not (is_whole and gradient.requires_grad):
            raise CamberError(
                f"prepare_grad must return the {self.size:,} entries of the gradient as one tensor "
                "with a graph. Take it with torch.autograd.grad(..., create_graph=True)."
            )
        with second_order_safe(gradient, variables=self._leaves):
            return _flat(gradients([gradient], self._leaves, [vec.view_as(gradient).to(gradient)]))

    def _apply_full(self, vec: Tensor) -> Tensor:
        """The product for all the data."""
        if not self._overrides("_apply_batch", *_GRADIENT_HOOKS):
            return self._by_engine(vec)
        self.dataloader_iter = self._counted_batches()
        total, weights = torch.zeros_like(vec), 0.0
        for index in range(self._batch_count()):
            self._drawn, self._recorder, self._seed = 0, Recorder(), index
            try:
                step = partial(self._apply_batch, vec)
                product = self._isolated(step) if self._overrides("_apply_batch") else step()
            finally:
                recorder, self._recorder, self._seed = self._recorder, Recorder(), None
            weight = self._weight(recorder)
            total, weights = total + weight * product.detach().to(total), weights + weight
        if not weights:
            raise CamberError("The dataloader gives no batch with a target that counts.")
        return total / weights

    def _overrides(self, *names: str) -> bool:
        """Whether a subclass, or an assignment to the instance, has replaced one of the methods."""
        found = (getattr(getattr(self, name), "__func__", None) for name in names)
        return any(f is not _OWN_METHODS[name] for f, name in zip(found, names, strict=True))

    def _isolated(self, function: Callable[[], Any]) -> Any:
        """Runs a subclass's code so that second derivatives are right, and buffers stay."""

        def run(attempt: Attempt) -> Any:
            if self._seed is not None:
                attempt.overrides |= self._recorder.overrides()
            return function()

        runner = Runner([self.model], {}, autocast_dtype(self.device), runs_once=True)
        with recording_gradients():
            return runner.run(run, self._batch_seed(), 2).result

    def _batch_seed(self) -> int:
        """Within all the data, a batch keeps its dropout masks, so that the matrix is fixed."""
        return mix_seed(0, self._products) if self._seed is None else mix_seed(self._seed, 0)

    def _weight(self, recorder: Recorder) -> float:
        """What the last batch's loss has divided by if it is a mean, and otherwise one."""
        losses = [call.loss for call in recorder.calls]
        if (losses and all(loss.reduction == "sum" for loss in losses)) or not self._is_mean():
            return 1
        return sum(loss.weight for loss in losses) if losses else self._drawn or 1

    def _is_mean(self) -> bool:
        """False if the engine finds that the criterion is no mean over the samples."""
        if self._mean is None or self._mean[0] is not self.criterion:
            # A subclass may use batches or a criterion that only its own code can run.
            is_mean, batch = True, self._last_batch
            with suppress(Exception):
                self._reduction(self._objective(batch, 0))
                is_mean = False
                is_mean = self._reduction(self._objective([batch] * 2, 0, single=False)) == "mean"
            self._mean = self.criterion, is_mean
        return self._mean[1]

    @staticmethod
    def _reduction(objective: Objective) -> str | None:
        data = Pass(Passes(objective, Plan.of(objective, "Gradient", order=1)))
        with data.passes.session():
            for _ in data:
                pass
        return data.counts.reduction

    def _objective(self, data: Any, seed: int, *, single: bool = True) -> Objective:
        return Objective(
            self.model,
            self.criterion,
            data,
            params=self._leaves,
            single_batch=single,
            micro_batch=self.max_samples,
            seed=seed,
        )

    def _by_engine(self, vec: Tensor) -> Tensor:
        """The product with one matrix, for as long as the model and the settings stay the same."""
        settings = id(self.dataloader), self.criterion, self.max_samples
        if self._kept is not None and self._kept[2] == settings and _is_unchanged(self._kept[1]):
            return self._kept[0](vec)
        hessian = Hessian(self._objective(self.dataloader, 0, single=False))

        def whole(vector: Tensor) -> Tensor:
            product, counts = hessian @ vector, hessian._graphs.counts
            return product / self._batch_count() if counts.reduction == "sum" else product

        times: Callable[[Tensor], Tensor] = whole
        try:
            product = whole(vec)
        except CamberError:
            # The criterion may not add up over batches, as a root mean square does not. Any other
            # fault shows again on the single batches.
            times, product = self._mean_over_batches, self._mean_over_batches(vec)
        self._kept = times, Fingerprint(self.model), settings
        return product

    def _mean_over_batches(self, vec: Tensor) -> Tensor:
        total, count = torch.zeros_like(vec), 0
        for count, batch in enumerate(self.dataloader, 1):
            total += Hessian(self._objective(batch, count)) @ vec
        if not count or count != self._batch_count():
            raise CamberError(_NO_BATCHES)
        return total / count

    def _batch_count(self) -> int:
        if not isinstance(self.dataloader, Sized):
            raise CamberError("The dataloader has no length. Pass list(dataloader).")
        return len(self.dataloader)

    def _counted_batches(self) -> Iterator[Any]:
        for batch in self.dataloader:
            self._drawn += batches.count_samples(batch) or 1
            self._last_batch = batch
            yield batch

    def _next_batch(self) -> Any:
        for _ in range(2):
            for batch in self.dataloader_iter:
                return batch
            self.dataloader_iter = self._counted_batches()
        raise CamberError(_NO_BATCHES)


_OWN_METHODS = dict(vars(HVPOperator))  # The user may patch the class itself.


def _flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _is_unchanged(fingerprint: Fingerprint) -> bool:
    try:
        fingerprint.require_unchanged()
    except CamberError:
        return False
    return True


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
