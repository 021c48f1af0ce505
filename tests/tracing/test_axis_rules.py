"""On PyTorch's operator samples, an entry changes only with the sample that its label names.

`CAMBER_OPERATORS=all` takes every operator, those without a gradient too.
"""

import warnings

import pytest
import torch

from camber.autograd.dispatch import observing
from camber.autograd.replacements.overrides import Overriding, for_order
from camber.autograd.tensors import identical
from camber.tracing.labels import Axis, Mixed, One
from camber.tracing.trace import Trace
from tests.operators import operators, samples

USUAL = """
    __getitem__ addmm argmax as_strided baddbmm cat cdist cumsum diagonal einsum equal fft.rfft flip
    gather index_add index_put index_select matmul nn.functional.batch_norm nn.functional.bilinear
    nn.functional.conv2d nn.functional.cross_entropy nn.functional.group_norm
    nn.functional.layer_norm nn.functional.max_pool1d nn.functional.pad.reflect
    nn.functional.scaled_dot_product_attention nn.functional.unfold repeat reshape roll scatter
    select_scatter softmax sort stack tensor_split topk tril unfold var_mean where
""".split()


def labellings(tensors):
    """Yields N and {place: axis}: each axis alone, and with those of its size in other tensors."""
    for place, tensor in enumerate(tensors):
        for dim, size in enumerate(tensor.shape):
            found = [{place: dim}]
            for aligned in (dim, dim - tensor.ndim):
                others = {
                    i: aligned % x.ndim
                    for i, x in enumerate(tensors)
                    if -x.ndim <= aligned < x.ndim and x.shape[aligned] == size
                }
                found += [others] if others not in found and min(others) == place else []
            yield from ((size, axes) for axes in found if size > 1 and tensor.numel())
            if size > 2 and size % 2 == 0 and tensor.numel():  # Each sample has several rows.
                yield 2, found[-1]


def owners(tensor, label, count):
    """The sample that each entry depends on, or -1 for none."""
    if not isinstance(label, Axis):
        return torch.full(tensor.shape, label.sample if isinstance(label, One) else -1)
    along = torch.arange(tensor.shape[label.dim]) // label.inner % count
    return along.view(-1, *[1] * (tensor.ndim - label.dim - 1)).expand(tensor.shape)


def altered(tensor, label, count, sample):
    """Indices stay in range, as they are taken from the next sample."""
    other = tensor * 0.9 if tensor.is_floating_point() else tensor.roll(label.inner, label.dim)
    return torch.where(owners(tensor, label, count) == sample, other, tensor)


def false_claims(sample, count, axes):
    """How many entries change with another sample than their own. `None` without any claim."""

    def copies(tensors):
        return [x.detach().clone(memory_format=torch.contiguous_format) for x in tensors]

    def run(tensors):
        with Overriding(for_order(1)):
            return sample.function(*tensors)

    given, trace = copies(sample.tensors), Trace(count)
    labels = {i: Axis(dim, given[i].shape[dim] // count) for i, dim in axes.items()}
    for place, label in labels.items():
        trace.start(given[place], label)
    with observing([trace]):
        results = run(given)
    claims = {i: x for i, x in enumerate(map(trace.label, results)) if not isinstance(x, Mixed)}
    if trace.doubt or trace.has_batch_statistics or not claims:
        return None
    # Under an observer, PyTorch may choose another kernel, which rounds differently.
    false, results = 0, run(copies(sample.tensors))
    for chosen in (0, count - 1):
        changed = copies(sample.tensors)
        for place, label in labels.items():
            changed[place] = altered(changed[place], label, count, chosen)
        try:
            others = run(changed)
        except RuntimeError:  # The altered values are outside the operator's domain.
            continue
        for i, label in claims.items():
            kept = owners(results[i], label, count) != chosen
            is_same = others[i].shape == kept.shape and identical(others[i][kept], results[i][kept])
            false += not is_same
    return false


@pytest.mark.slow
def test_a_label_names_the_only_sample_that_an_entry_depends_on():
    claims, faults = 0, []
    for op in operators(USUAL, drawn=20, differentiable=False):
        for sample in samples(op, 8):
            for count, axes in labellings(sample.tensors):
                with warnings.catch_warnings(action="ignore"):
                    false = false_claims(sample, count, axes)
                claims += false is not None
                faults += [(sample.name, count, axes)] if false else []
    assert claims
    assert not faults
