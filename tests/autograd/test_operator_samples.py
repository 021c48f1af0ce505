"""PyTorch's own operator samples: each result of camber is right, or else refused.

By default a few operators run. `CAMBER_OPERATORS=all pytest -s` runs them all, in about ten
minutes, and prints the counts.
"""

from collections import Counter

import pytest
import torch
from torch.nn import functional as F

from camber.autograd.dispatch import Observer, observing
from camber.autograd.graph import coarsest_dtype, kind, walk
from camber.autograd.second_order import repair
from camber.autograd.trusted import TRUSTED, untrusted
from camber.autograd.vjp import vmap
from tests.autograd.sweep import LEFT_OUT_BY_DESIGN, compare, derivative, is_near, slope
from tests.operators import CHOICE, Sample, as_real, operators, samples

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

USUAL = """
    addmm as_strided_scatter cdist fft.hfftn index_put logcumsumexp masked.normalize
    nn.functional.batch_norm nn.functional.conv2d nn.functional.layer_norm
    nn.functional.max_unpool2d roll
""".split()

# These kernels do not check that their tensors match in size, so fewer rows would corrupt memory.
UNCHECKED = {
    "native_batch_norm",
    "_native_batch_norm_legit",
    "_batch_norm_with_update",
    "_segment_reduce",
    "lu_unpack",
}


class Draws(Observer):
    def __init__(self, sample):
        self.any = False
        with observing([self]):
            sample.function(*sample.tensors)

    def before(self, call):
        self.any |= call.draws()


def has_batch_axis(sample):
    return sample.tensors[0].ndim > 0 and 2 <= len(sample.tensors[0]) <= 10


def cases(op):
    """Yields the sample, the arrangement, N and `micro_batch`. See `sweep.Around`."""
    shared = ("parameters", 3), ("loop", 3), ("loop", 1)
    for sample, (arrangement, count) in zip(samples(op, 3), shared, strict=False):
        yield sample, arrangement, count, None
    batched = () if op.name in UNCHECKED else (("batches", 3), ("batch", 1), ("batches", 2))
    for sample, (arrangement, size) in zip(samples(op, 3, has_batch_axis), batched, strict=False):
        count = len(sample.tensors[0])
        # Micro-batches draw other random numbers than a whole batch.
        yield sample, arrangement, count, None if Draws(sample).any else min(size, count - 1)
        if size == 3:
            yield sample, arrangement, 1, None


def test_each_result_is_right_or_refused():
    counts, wrong = Counter(), []
    for op in operators(USUAL, drawn=6):
        for sample, *setting in cases(op):
            for quantity, verdict, detail in compare(sample, *setting):
                counts[verdict, detail[:45] if verdict == "refused" else ""] += 1
                wrong += [(sample.name, *setting, quantity, detail)] if verdict == "wrong" else []
    print(*(f"{count} {' '.join(key)}" for key, count in counts.most_common()), sep="\n")
    assert not wrong
    assert counts["right", ""] > 0.8 * counts.total()


def written_into(x, y):
    z = x.clone()
    z[1:].mul_(y[1:])
    z[:, 0].copy_(y[:, 1])
    return [z]


def dropped(x, y):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return [torch.native_dropout(x * y, 0.5, True)[0]]


def further_samples():
    """For the kinds of nodes that no sample of PyTorch's makes."""
    functions = {
        "in place": written_into,
        "dropout": dropped,
        "alias": lambda x, y: [torch.ops.aten._reshape_alias(x * y, [9], [1])[...]],
        "spatial loss": lambda x, y: [
            F.nll_loss((x * y).view(1, 3, 1, 3), torch.tensor([[[0, 2, 1]]]), reduction="none")
        ],
    }
    for name, function in functions.items():
        yield Sample(name, function, [*torch.randn(2, 3, 3, dtype=torch.float64).requires_grad_()])


def gradient_of(sample):
    """A sample whose graph holds the backward nodes of this one."""

    def function(*tensors):
        leaves = [x for x in tensors if x.requires_grad]
        results = [as_real(x) for x in sample.function(*tensors) if x.requires_grad]
        total = sum((x.asinh().sum() for x in results), torch.zeros(()))
        repair(walk(total))
        return [slope(total, leaves, create_graph=True)]

    return Sample(f"{sample.name}, its gradient", function, sample.tensors)


def derivative_faults(sample, seen):
    """What is wrong with autograd's derivatives. It adds the kinds that it has tested to `seen`."""
    tensors = [x.detach().clone().requires_grad_(x.requires_grad) for x in sample.tensors]
    leaves = [x for x in tensors if x.requires_grad and x.dtype == torch.float64]

    def output():
        results = [as_real(x).flatten() for x in sample.function(*tensors) if x.requires_grad]
        return torch.cat(results or [torch.zeros(0)])

    def backward(root, cotangent, **options):
        found = torch.autograd.grad(
            root, leaves, cotangent, retain_graph=True, materialize_grads=True, **options
        )
        return torch.cat([(g.to_dense() if g.is_sparse else g).flatten() for g in found])

    y = output()
    graph = walk(y)
    is_double = leaves and y.numel() and coarsest_dtype(graph) == torch.float64
    if not is_double or untrusted(graph):
        return
    repair(graph)
    u, zero = torch.randn_like(y).requires_grad_(), torch.zeros_like(y).requires_grad_()
    gradient, rows = backward(y, u, create_graph=True), torch.randn(3, len(y), dtype=y.dtype)
    # Finite differences show nothing where a value is huge, and camber refuses what is not finite.
    if not (y.abs().max() < 1e6 and gradient.isfinite().all()):
        return
    looped = torch.stack([backward(y, row) for row in rows])
    if not is_near(vmap(lambda row: backward(y, row), rows), looped, 1e-12):
        yield "vmap"
    v = torch.randn_like(gradient)
    along = slope(backward(y, zero, create_graph=True) @ v, [zero])
    if not is_near(along, slope(gradient @ v, [u]), 1e-12):
        yield "Jacobian product at a cotangent of zeros"
    change = None if sample.name.startswith(LEFT_OUT_BY_DESIGN) else derivative(output, leaves, v)
    if change is not None and not is_near(along, change, 1e-5):
        yield "Jacobian product"
    second, expected = (
        slope(gradient @ v, leaves),
        derivative(lambda: backward(output(), u), leaves, v),
    )
    if expected is not None and second.isfinite().all():
        seen.update(map(kind, graph))
        if not is_near(second, expected, 1e-5):
            yield "second derivative"
        # PyTorch raises on the third derivative of a transposed convolution with `output_padding`.
        if not (sample.name.endswith("its gradient") or "conv_transpose" in sample.name):
            yield from derivative_faults(gradient_of(sample), seen)


def test_trusted_nodes_have_right_second_derivatives_and_are_batched_rightly():
    found = [sample for op in operators(USUAL, drawn=40) for sample in samples(op, 10)]
    seen, faults = set(), []
    for sample in [*found, *further_samples()]:
        faults += [(sample.name, fault) for fault in derivative_faults(sample, seen)]
    assert not faults
    assert CHOICE != "all" or not TRUSTED - seen
