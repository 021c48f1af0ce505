"""Builds a model around each operator sample, and compares camber with plain references."""

from contextlib import nullcontext
from functools import cached_property

import torch
from torch import nn
from torch.nn import functional as F

import camber
from camber.autograd.graph import coarsest_dtype, walk
from camber.autograd.replacements.overrides import Overriding, for_order
from tests.operators import as_real
from tests.reference import flat

_STEP = 1e-6

LEFT_OUT_BY_DESIGN = "normal", "nn.functional.embedding", "linalg.svd", "svd"
"""PyTorch documents that it leaves out the gradient of a draw, of the row of `padding_idx`, and of
the singular vectors that `full_matrices` adds."""


def _two_features(rows):
    """Maps (n, K) to (n, 2), for any K."""
    width = rows.shape[1]
    weights = torch.arange(1, 2 * width + 1, dtype=torch.float64).view(width, 2).cos()
    return rows @ weights / (width + 1)


class Around(nn.Module):
    """An operator between parameters and two logits.

    In `arrangement`:
        "parameters": it runs once, on the parameters alone.
        "loop": it runs once for each sample, on parameters that the sample scales.
        "batch": it runs once, and the first axis of its first tensor is the batch.
        "batches": likewise for each of its tensors that has as many rows as the first.
    """

    def __init__(self, sample, arrangement, count):
        super().__init__()
        self.function, self.arrangement = sample.function, arrangement
        self.constants = [x.detach().clone() for x in sample.tensors]
        self.batched = batched_places(sample, arrangement)
        self.weights, self.scaled = nn.ParameterDict(), set()
        for place, x in enumerate(sample.tensors):
            if x.requires_grad and x.dtype == torch.float64 and x.numel():
                if place in self.batched or x.numel() > 60:  # Then few parameters scale it.
                    self.scaled.add(place)
                    x = torch.ones(x.shape[1:][-1:], dtype=torch.float64)
                self.weights[str(place)] = nn.Parameter(x.detach().clone())
        self.bias = nn.Parameter(torch.tensor([0.3, -0.2], dtype=torch.float64))
        inputs = [self.constants[place][:count].clone() for place in self.batched]
        scales = torch.linspace(0.95, 0.99, count, dtype=torch.float64)
        self.batch = (scales, *inputs, torch.arange(count) % 2)
        self.kept = None

    def forward(self, scales, *inputs):
        given = dict(enumerate(self.constants)) | dict(zip(self.batched, inputs, strict=True))
        for key, weight in self.weights.items():
            given[int(key)] = given[int(key)] * weight if int(key) in self.scaled else weight
        if self.arrangement == "loop":
            rows = torch.cat([self._rows(given, 1, scale) for scale in scales])
        else:
            rows = self._rows(given, len(scales) if self.batched else 1)
        return (rows * scales[:, None] + self.bias).asinh()

    def _rows(self, given, count, scale=None):
        tensors = [
            x * scale if scale is not None and str(place) in self.weights else x
            for place, x in given.items()
        ]
        results = self.function(*tensors)
        if self.kept is None:  # The first run, on the whole batch, fixes how results are read.
            used = (i for i, x in enumerate(results) if x.requires_grad and x.numel())
            self.kept = {i: results[i].numel() % count == 0 for i in used}
        # A result that has no row for each sample is given to all of them.
        features = (
            _two_features(as_real(results[i]).reshape(count if has_rows else 1, -1))
            for i, has_rows in self.kept.items()
        )
        return sum(features, torch.zeros(1, 2, dtype=torch.float64))


def batched_places(sample, arrangement):
    if not arrangement.startswith("batch"):
        return []
    tensors = sample.tensors if arrangement == "batches" else sample.tensors[:1]
    return [i for i, x in enumerate(tensors) if x.shape[:1] == tensors[0].shape[:1]]


def _forward(model, batch):
    return model(*batch[:-1]), batch[-1]


def derivative(function, tensors, direction):
    """Central differences of `function()` along a flat direction, or `None` at a kink."""
    starts, values = [x.data for x in tensors], []
    parts = direction.split([x.numel() for x in tensors])
    for step in (_STEP, 0, -_STEP):
        for x, start, part in zip(tensors, starts, parts, strict=True):
            x.data = start.clone().add_(part.view_as(x), alpha=step)
        values.append(function().detach())
    for x, start in zip(tensors, starts, strict=True):
        x.data = start
    up, down = (values[0] - values[1]) / _STEP, (values[1] - values[2]) / _STEP
    is_smooth = (up - down).norm() <= 1e-3 * (up + down).norm() + 1e-8 * (1 + values[1].norm())
    return (up + down) / 2 if is_smooth and (up + down).isfinite().all() else None


def slope(scalar, tensors, **options):
    if not scalar.requires_grad:
        return torch.cat([torch.zeros_like(x).flatten() for x in tensors])
    found = torch.autograd.grad(
        scalar, tensors, retain_graph=True, materialize_grads=True, **options
    )
    return torch.cat([g.to_dense().flatten() for g in found])


def is_near(actual, expected, tolerance):
    return bool((actual - expected).norm() <= tolerance * (expected.norm() + 1e-2))


class Reference:
    """First derivatives by plain autograd on the whole batch, and second ones by differences.

    Args:
        context: Gives a context manager for each forward pass.
    """

    def __init__(self, model, context=nullcontext):
        self.model, self.parameters, self.context = model, list(model.parameters()), context
        generator = torch.Generator().manual_seed(0)
        size = sum(p.numel() for p in self.parameters)
        self.vector = torch.randn(size, generator=generator, dtype=torch.float64)
        self.entries = torch.randperm(size, generator=generator)[:4]
        self.units = torch.eye(size, dtype=torch.float64)
        self.output, self.target = self._output(), model.batch[-1]
        self.jacobian = torch.stack([slope(z, self.parameters) for z in self.output.flatten()])
        self.probabilities = self.output.detach().softmax(1)
        self.is_finite = bool(self.output.isfinite().all() and self.jacobian.isfinite().all())
        self.eps = torch.finfo(coarsest_dtype(walk(self.output))).eps
        change = self._derivative(lambda: self._output().flatten(), self.vector)
        self.has_true_gradient = change is None or is_near(
            self.jacobian @ self.vector, change, 1e-5
        )

    def _output(self):
        with self.context():
            return _forward(self.model, self.model.batch)[0]

    def _gradient(self, **options):
        return slope(F.cross_entropy(self._output(), self.target), self.parameters, **options)

    def _derivative(self, function, vector):
        return derivative(function, self.parameters, vector) if self.eps < 1e-10 else None

    def _hessian_times(self, vector):
        found = self._derivative(self._gradient, vector) if self.has_true_gradient else None
        try:
            if found is None:
                found = slope(self._gradient(create_graph=True) @ vector, self.parameters)
        except RuntimeError:  # At a kink, and without a second derivative in PyTorch.
            return torch.full_like(vector, torch.nan)
        return found

    @cached_property
    def _ggn(self):
        rows = self.jacobian[::2] - self.jacobian[1::2]
        return rows.T @ (self.probabilities.prod(1, keepdim=True) * rows) / len(rows)

    def value(self, quantity):
        if quantity == "Hessian":
            return self._hessian_times(self.vector)
        if quantity == "DiagHessian":
            return torch.stack([self._hessian_times(self.units[i])[i] for i in self.entries])
        if quantity == "SampleGradients":
            residuals = self.probabilities - F.one_hot(self.target, 2)
            return (residuals[..., None] * self.jacobian.unflatten(0, (-1, 2))).sum(1)
        return self._ggn @ self.vector if quantity == "GGN" else self._ggn.diag()


QUANTITIES = "Hessian", "GGN", "SampleGradients", "DiagGGN", "DiagHessian"


def _cambers(quantity, objective, reference):
    if quantity in ("Hessian", "GGN"):
        return getattr(camber, quantity)(objective) @ reference.vector
    found = camber.collect(objective, getattr(camber, quantity)())
    if quantity == "SampleGradients":
        return flat(found, 1)
    return flat(found)[reference.entries] if quantity == "DiagHessian" else flat(found)


def compare(sample, arrangement, count, micro_batch=None):
    """Yields (quantity, verdict, detail). A verdict is right, refused, undefined or wrong."""
    model = Around(sample, arrangement, count)
    try:
        reference = Reference(model)
    except (RuntimeError, TypeError, ValueError, AssertionError, IndexError):
        return  # The operator does not take its tensors in this arrangement.
    if not (reference.is_finite and model.kept):
        return
    if not (reference.has_true_gradient or sample.name.startswith(LEFT_OUT_BY_DESIGN)):
        # Finite differences must then confirm the gradient of camber's own formula.
        plain, reference = reference, Reference(model, lambda: Overriding(for_order(1)))
        if not (reference.has_true_gradient and is_near(reference.output, plain.output, 1e-12)):
            yield "Gradient", "wrong", "is not the derivative in PyTorch"
            return
    options = {"single_batch": True, "micro_batch": micro_batch, "seed": 0, "memory": 1e9}
    objective = camber.Objective(
        model, nn.CrossEntropyLoss(), model.batch, forward=_forward, **options
    )
    for quantity in QUANTITIES:
        yield quantity, *_verdict(quantity, objective, reference)


def _verdict(quantity, objective, reference):
    try:
        found = _cambers(quantity, objective, reference)
    except camber.CamberError as error:
        return "refused", str(error)
    except Exception as error:
        return "wrong", f"raises {error!r}"
    expected = reference.value(quantity)
    if is_near(found, expected, max(3e-5 if "Hessian" in quantity else 1e-9, 8 * reference.eps)):
        return "right", ""
    if not expected.isfinite().all():
        return "undefined", ""
    return "wrong", f"is off by {(found - expected).norm():.1e} of {expected.norm():.1e}"
