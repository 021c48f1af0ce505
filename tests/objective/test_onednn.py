"""Products through oneDNN. The tests take that way on any CPU, and at any size."""

import copy

import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

import camber
from camber.graph import forms, patches, sample_gradient
from camber.objective import onednn
from camber.objective.nodes import kind, walk
from camber.objective.onednn_nodes import Addmm, Mm
from camber.objective.substitutes import differentiable
from tests import zoo
from tests.reference import Net, Problem, assert_near, flat


@pytest.fixture
def _preferred(monkeypatch, device):
    if device.type != "cpu" or not torch.backends.mkl.is_available():
        pytest.skip("oneDNN stands in for MKL alone")
    monkeypatch.setattr(onednn, "_outruns_blas", lambda: True)


@pytest.fixture
def _always(_preferred, monkeypatch):
    monkeypatch.setattr(onednn, "_WORK_FOR_A_THREAD", 0)
    monkeypatch.setattr(onednn, "_NARROWEST", 1)
    monkeypatch.setattr(forms, "_WORTH_TRANSPOSING", 0)


def calls_of(name, monkeypatch):
    calls, kernel = [], getattr(onednn, name)
    monkeypatch.setattr(onednn, name, lambda *args: calls.append(args) or kernel(*args))
    return calls


def twins(tensor):
    return [node for node in walk(tensor) if getattr(node, "_forward_cls", None) in (Mm, Addmm)]


def in_float32(problem):
    narrow = copy.deepcopy(problem)
    for module in (narrow.model, narrow.loss):
        if isinstance(module, nn.Module):
            module.float()
    narrow.batch = tree_map_only(
        torch.Tensor, lambda x: x.float() if x.is_floating_point() else x, narrow.batch
    )
    return narrow


LAYOUTS = [
    lambda rows, columns: torch.randn(rows, columns),
    lambda rows, columns: torch.randn(columns, rows).T,
    lambda rows, columns: torch.randn(rows + 1, 2 * columns + 3)[1:, 3::2],
    lambda rows, columns: torch.randn(columns, rows + 2)[:, 2:].T,
    lambda rows, columns: torch.randn(columns).expand(rows, columns),
]
layouts, sizes = st.sampled_from(LAYOUTS), st.sampled_from([1, 3, 16, 33, 96, 257])


@pytest.mark.usefixtures("_preferred")
@settings(max_examples=150)
@given(layouts, layouts, sizes, sizes, sizes, st.booleans())
def test_product_in_any_layout(first, second, rows, inner, columns, biased):
    left, right = first(rows, inner), second(inner, columns)
    bias = torch.randn(columns, 2)[:, 1] if biased else None
    expected = left.double() @ right.double() + (bias if biased else 0)
    bound = 1e-6 * (left.abs() @ right.abs() + 1)
    assert ((onednn.product(left, right, bias) - expected).abs() <= bound).all()
    assert biased or ((onednn.outer_products(left.T, right) - expected).abs() <= bound).all()


@pytest.mark.usefixtures("_preferred")
@pytest.mark.parametrize("rows", [2**13, 2**17 + 1, 2**19])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_long_sum_keeps_the_accuracy_of_float32(rows, transposed):
    left, right = LAYOUTS[transposed](rows, 32).abs(), torch.rand(rows, 32)
    assert_near(onednn.outer_products(left, right), left.double().T @ right.double(), 2e-6)


@pytest.mark.usefixtures("_always")
def test_sequences_of_any_length_share_a_few_kernels(monkeypatch):
    names = "_plain_product", "_as_pixels", "products_by_sample"
    calls = [calls_of(name, monkeypatch) for name in names]
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    data = [(torch.randn(2, length, 3), torch.randn(2, length, 2)) for length in range(17, 32)]
    objective = camber.Objective(model, nn.MSELoss(), data)
    camber.collect(objective, camber.Variance(), camber.KFAC())
    camber.Hessian(objective) @ torch.randn(26)
    sizes = {size for kernel in calls for args in kernel for size in args[0].shape if size > 16}
    assert {32, 40, 48, 56} <= sizes <= {20, 24, 28, 32, 40, 48, 56}


PRODUCTS = {
    "linear": lambda x, w, b: F.linear(x, w, b),
    "no bias": lambda x, w, b: F.linear(input=x, weight=w) * b,
    "positions": lambda x, w, b: F.linear(x.view(2, 3, 4).transpose(0, 1), w, b).relu_(),
    "addmm": lambda x, w, b: torch.addmm(b, x, w.T).relu_(),
    "operator": lambda x, w, b: (x.view(2, 3, 4) @ w.T).add_(b),
    "long sum": lambda x, w, b: (x.T @ (x @ w.T + b)[:, :1]).tanh_(),
    "weight first": lambda x, w, b: torch.matmul(w, x.T).T + b,
}


@pytest.mark.usefixtures("_always")
@pytest.mark.parametrize("name", PRODUCTS)
def test_twins_have_three_derivatives(name):
    operands = [torch.randn(shape, requires_grad=True) for shape in ((6, 4), (5, 4), (5,))]
    wide = [x.detach().double().requires_grad_() for x in operands]
    with differentiable(twice=False):
        found = PRODUCTS[name](*operands)
    expected = PRODUCTS[name](*wide)
    assert twins(found)
    for _ in range(4):
        assert_near(found, expected, 1e-5)
        found, expected = (
            nn.utils.parameters_to_vector(
                g.contiguous() for g in torch.autograd.grad(y.pow(2).mean(), x, create_graph=True)
            )
            for y, x in ((found, operands), (expected, wide))
        )


@pytest.mark.usefixtures("_always")
def test_a_backward_pass_computes_only_what_is_asked_for(monkeypatch):
    layer, x = nn.Linear(4, 5), torch.randn(6, 4, requires_grad=True)
    with differentiable(twice=False):
        total = layer(x).sum()
    calls = calls_of("_plain_product", monkeypatch)
    for wanted, products in ((layer.bias, 0), (x, 1), (layer.weight, 1), ([x, layer.weight], 2)):
        calls.clear()
        gradients = torch.autograd.grad(total, wanted, retain_graph=True)
        assert len(calls) == products
        assert all(gradient.is_contiguous() for gradient in gradients)


@pytest.mark.usefixtures("_always")
def test_a_frozen_layer_does_not_hold_its_inputs():
    layer, x = nn.Linear(4, 5).requires_grad_(False), torch.randn(6, 4, requires_grad=True)
    with differentiable(twice=False):
        output = layer(x)
    (node,) = twins(output)
    assert (kind(node), node._saved_mat1) == ("Addmm", None)


@pytest.mark.usefixtures("_always")
def test_inputs_that_were_overwritten_are_refused():
    def overwriting(self, x):
        output = self.layer(x)
        x.zero_()
        return output

    model, batch = Net(overwriting, layer=nn.Linear(4, 3)), (torch.randn(6, 4), torch.randn(6, 3))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        camber.collect(camber.Objective(model, nn.MSELoss(), batch), camber.Variance())


def with_a_tangent(x, w):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(F.linear(forward_ad.make_dual(x, x.cos()), w)).tangent


def without_onednn(x, w):
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        return F.linear(x, w)


@pytest.mark.usefixtures("_always")
@pytest.mark.parametrize(
    "function",
    [
        with_a_tangent,
        without_onednn,
        torch.autocast("cpu")(lambda x, w: F.linear(x, w)),
        torch.vmap(lambda x, w: F.linear(x[None], w), (0, None)),
        lambda x, w: F.linear(x.double(), w.double()),
        lambda x, w: F.linear(x[:0], w),
        lambda x, w: F.linear(x[0], w),
        lambda x, w: F.linear(x, w, w[0, :1]),
        lambda x, w: x.to_sparse() @ w.T,
        lambda x, w: x @ w.T.expand(2, 4, 5),
        lambda x, w: torch.addmm(w[:, 0], x, w.T, alpha=2),
    ],
)
def test_other_products_are_left_to_pytorch(function):
    x, w = torch.randn(6, 4), torch.randn(5, 4, requires_grad=True)
    with differentiable(twice=False):
        found = function(x, w)
    assert not twins(found)
    assert torch.equal(found, function(x, w))


@pytest.mark.usefixtures("_always")
def test_sizes_that_do_not_match_give_pytorchs_error():
    with differentiable(twice=False), pytest.raises(RuntimeError, match="cannot be multiplied"):
        F.linear(torch.randn(6, 3), torch.randn(5, 4))


def assert_right_in_float32(problem, *sizes):
    objective, rows = in_float32(problem).objective(*sizes), problem.sample_gradients
    found = camber.collect(
        objective,
        camber.SampleGradients(),
        camber.SampleSquaredNorms(),
        camber.Variance(),
        camber.Gradient(),
        camber.DiagGGN(),
    )
    assert_near(flat(found[0], 1), rows, 1e-4)
    assert_near(sum(found[1].values()), rows.square().sum(1), 1e-4)
    assert_near(flat(found[2]), rows.var(0, correction=0), 1e-4)
    assert_near(flat(found[3]), problem.gradient(), 1e-4)
    assert_near(flat(found[4]), problem.ggn.diagonal(), 1e-4)
    return objective


@pytest.mark.usefixtures("_always")
@pytest.mark.parametrize("name", zoo.PROBLEMS)
def test_the_zoo(name):
    problem = zoo.make(name)
    objective, wide = assert_right_in_float32(problem, 3, 2), problem.objective(3, 2)
    vector = torch.randn(len(problem.ggn))
    assert_near(camber.GGN(objective) @ vector, problem.ggn @ vector.double(), 1e-4)
    assert_near(camber.Hessian(objective) @ vector, problem.hessian_times(vector.double()), 1e-4)
    assert_near(*(flat(camber.collect(x, camber.DiagHessian())) for x in (objective, wide)), 1e-4)
    assert repr(camber.explain(objective)) == repr(camber.explain(wide))
    if name != "loss_that_is_not_convex":
        assert_near(*(camber.collect(x, camber.KFLR()).to_dense() for x in (objective, wide)), 1e-4)


@pytest.mark.usefixtures("_always")
def test_a_layer_that_all_samples_share():
    def run(self, x):
        return (x * self.embed(self.code).tanh().mean(0)).sin()

    model = Net(run, embed=nn.Linear(2, 3), code=torch.randn(4, 2)).double()
    batch = torch.randn(5, 3).double(), torch.randint(3, (5,))
    objective = assert_right_in_float32(Problem(model, nn.CrossEntropyLoss(), batch))
    assert all(path.fast for path in camber.explain(objective).values())


@pytest.mark.usefixtures("_always")
@pytest.mark.parametrize(
    ("kernel", "axes", "positions_for_an_output"),
    [*(("products_by_sample", n, 1000) for n in (1, 2, 3)), ("kernel_gradients_by_sample", 2, 0)],
)
def test_convolutions(kernel, axes, positions_for_an_output, monkeypatch):
    monkeypatch.setattr(patches, "_POSITIONS_FOR_AN_OUTPUT", positions_for_an_output)
    calls = calls_of(kernel, monkeypatch)

    def each_axis(lowest, highest):
        return st.tuples(*[st.integers(lowest, highest)] * axes)

    @settings(max_examples=12)
    @given(
        channels=st.tuples(st.integers(1, 3), st.integers(1, 3)),
        window=st.tuples(each_axis(1, 3), each_axis(1, 3), each_axis(0, 2), each_axis(1, 2)),
        size=each_axis(5, 8),
    )
    def check(channels, window, size):
        torch.manual_seed(0)
        layer, x = (
            getattr(nn, f"Conv{axes}d")(*channels, *window),
            torch.randn(5, channels[0], *size),
        )
        head = nn.Linear(layer(x)[0].numel(), 4).requires_grad_(False)
        model = nn.Sequential(layer, nn.Tanh(), nn.Flatten(), head).double()
        calls.clear()
        problem = Problem(model, nn.CrossEntropyLoss(), (x.double(), torch.randint(4, (5,))))
        assert_right_in_float32(problem, 4, 1)
        is_trivial = head.in_features == channels[1] or window[0] == (1, 1)  # in size, or in kernel
        assert calls or is_trivial

    check()


@pytest.mark.usefixtures("_always")
@settings(max_examples=60)
@given(
    channels=st.tuples(*[st.sampled_from([16, 24, 32])] * 2),
    window=st.tuples(
        *(st.tuples(*[st.integers(*ends)] * 2) for ends in ((2, 4), (1, 3), (0, 2), (1, 2)))
    ),
    samples=st.integers(1, 3),
)
def test_kernel_gradients_in_both_layouts(channels, window, samples):
    (kernel, stride, padding, dilation), images = window, torch.randn(samples, channels[0], 9, 8)
    cotangents = torch.randn_like(nn.Conv2d(*channels, *window)(images))
    found = onednn.kernel_gradients_by_sample(cotangents, images, *window)
    columns = F.unfold(images.double(), kernel, dilation, padding, stride)
    assert_near(found.movedim(-1, 2).flatten(2), cotangents.flatten(2).double() @ columns.mT, 1e-5)


@pytest.mark.usefixtures("_always")
def test_chunks_that_take_different_kernels_add_up(monkeypatch):
    monkeypatch.setattr(sample_gradient, "chunks", lambda *_: iter([slice(0, 1), slice(1, 4)]))
    monkeypatch.setattr(onednn, "SMALL_RESULT", 16 * 16 * 9)
    calls = [calls_of(x, monkeypatch) for x in ("kernel_gradients_by_sample", "products_by_sample")]
    model = nn.Sequential(nn.Conv2d(16, 16, 3), nn.Tanh(), nn.AvgPool2d(4), nn.Flatten())
    batch = torch.randn(4, 16, 6, 6).double(), torch.randint(16, (4,))
    assert_right_in_float32(Problem(model.double(), nn.CrossEntropyLoss(), batch))
    assert all(calls)


@pytest.mark.usefixtures("_preferred")
def test_at_the_sizes_where_it_pays(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    names = "product", "outer_products", "products_by_sample", "kernel_gradients_by_sample"
    calls = [calls_of(name, monkeypatch) for name in names]
    layers = nn.Conv2d(16, 16, 3), nn.AvgPool2d(2), nn.Conv2d(16, 96, 3, 1, 1), nn.AvgPool2d(3)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(864, 400), nn.Tanh(), nn.Linear(400, 4))
    batch = torch.randn(48, 16, 21, 21).double(), torch.randint(4, (48,))
    problem = Problem(model.double(), nn.CrossEntropyLoss(), batch)
    vector = torch.randn(sum(p.numel() for p in model.parameters()))

    def results(problem):
        objective, v = problem.objective(), vector.to(problem.batch[0])
        quantities = camber.Variance(), camber.DiagGGN(), camber.KFLR()
        variance, diagonal, kflr = camber.collect(objective, *quantities)
        return *variance.values(), *diagonal.values(), kflr @ v, camber.Hessian(objective) @ v

    for found, expected in zip(results(in_float32(problem)), results(problem), strict=True):
        assert_near(found, expected, 5e-6)
    assert all(calls)
