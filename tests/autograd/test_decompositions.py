"""Operations with a derivative that PyTorch lacks or gets wrong."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import camber
from tests import zoo
from tests.reference import Net, Problem, assert_near, classification, flat, mlp
from tests.versions import torchscript


def connectionist(output, target):
    scores = output.view(-1, 4, 3).log_softmax(2).transpose(0, 1)
    labels = torch.stack([1 + target % 2, 1 + target // 2], 1)
    return F.ctc_loss(scores, labels, 4 - target % 2, 2 - target // 2)


def attention(output, target):
    heads = output.view(-1, 1, 4, 3)
    return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).square().mean()


LOSSES = {
    "ctc": connectionist,
    "attention": attention,
    "margin": nn.MultiMarginLoss(p=2, weight=torch.rand(12).double()),
    "hardsigmoid": lambda o, t: F.hardsigmoid(4 * o).square().mean(),
    "cdist": lambda o, t: torch.cdist(o.view(-1, 4, 3), o.view(-1, 4, 3), p=3).mean(),
    "pdist": lambda o, t: F.pdist(o.view(-1, 3)).mean(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_substitutes_keep_the_value_and_give_the_hessian(name):
    problem = Problem(mlp(outputs=12), LOSSES[name], classification())
    assert_near(
        camber.collect(problem.objective(), camber.Loss()), problem.value(*problem.run()).detach()
    )
    assert_near(camber.Hessian(problem.objective()).to_dense(), problem.hessian, 1e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 2e-2)])
@pytest.mark.parametrize("mask", ["causal", "fixed", "learned"])
@pytest.mark.parametrize("kernel", ["FLASH", "EFFICIENT", "CUDNN"])
def test_fused_attention_in_a_computed_loss(kernel, mask, dtype, tolerance):
    def product(dtype, backend):
        *inputs, bias = (x.to(dtype, copy=True).requires_grad_() for x in values)
        leaves = [*inputs, bias] if mask == "learned" else inputs
        bias = {"causal": None, "fixed": bias.detach(), "learned": bias}[mask]
        with sdpa_kernel([backend, SDPBackend.MATH], set_priority=True):
            output = F.scaled_dot_product_attention(*inputs, bias, is_causal=bias is None)
        vectors = [x.flip(-1).to(dtype) for x in values[: len(leaves)]]
        if backend != SDPBackend.MATH:
            return camber.hessian_vector_product(output.square().sum(), leaves, vectors)
        slopes = torch.autograd.grad(output.square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(slopes, leaves, vectors)

    values = [*torch.randn(3, 2, 2, 8, 64).half(), torch.randn(2, 2, 8, 8).half()]
    found = product(dtype, getattr(SDPBackend, f"{kernel}_ATTENTION"))
    for actual, expected in zip(found, product(torch.float64, SDPBackend.MATH), strict=True):
        assert_near(actual, expected, tolerance)


@pytest.mark.parametrize("stride", [2, (1, 2), (3, 1)], ids=str)
@pytest.mark.parametrize("channels", [3, 12])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_strided_pointwise_convolution_on_few_channels(stride, channels, layout):
    layers = nn.Conv2d(channels, 4, 1, stride), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model, x, y = nn.Sequential(*layers), torch.randn(32, channels, 20, 20), torch.arange(32) % 4
    exact = Problem(copy.deepcopy(model).double(), nn.CrossEntropyLoss(), (x.double(), y))
    batch = x.contiguous(memory_format=layout), y
    objective = camber.Objective(model.to(memory_format=layout), exact.loss, batch)
    vector = torch.randn(len(exact.gradient()))
    assert_near(flat(camber.collect(objective, camber.Gradient())), exact.gradient(), 1e-4)
    found = camber.collect(objective, camber.SampleGradients())
    assert_near(flat(found, 1), exact.sample_gradients, 1e-4)
    assert_near(camber.Hessian(objective) @ vector, exact.hessian_times(vector.double()), 1e-4)


@pytest.mark.parametrize("scatter", ["function", "method"])
@pytest.mark.parametrize("skipped", [0, 2])
def test_a_strided_scatter_gets_the_gradient_of_its_values(scatter, skipped):
    def run(self, x):
        z = F.pad(self.body(x), (0, 0, skipped, 0))[skipped:]  # it starts later in its memory
        write = (torch if scatter == "function" else torch.Tensor).as_strided_scatter
        return write(z, z[:, 0].sin(), (len(x),), (3,), z.storage_offset() + 1)

    problem = Problem(Net(run, body=mlp()), nn.CrossEntropyLoss(), classification())
    loss, gradient = camber.collect(problem.objective(), camber.Loss(), camber.Gradient())
    assert_near(loss, problem.value(*problem.run()).detach())
    units = torch.eye(len(flat(gradient)), dtype=torch.float64)
    slopes = [problem.difference(lambda: problem.value(*problem.run()), unit) for unit in units]
    assert_near(flat(gradient), torch.stack(slopes).detach(), 1e-7)


def test_a_strided_scatter_keeps_the_layout_of_its_input():
    def run(self, x):
        z = x.new_ones(len(x), 4)[:, :3]
        z = torch.as_strided_scatter(z, self.body(x)[:, 0].sin(), (len(x),), (4,))
        return z.as_strided((len(x), 3), (4, 1))

    problem = Problem(Net(run, body=mlp()), nn.CrossEntropyLoss(), classification())
    loss, gradient = camber.collect(problem.objective(), camber.Loss(), camber.Gradient())
    assert_near(loss, problem.value(*problem.run()).detach())
    direction = torch.randn_like(flat(gradient))
    slope = problem.difference(lambda: problem.value(*problem.run()), direction)
    assert_near(flat(gradient) @ direction, slope.detach(), 1e-7)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_a_strided_scatter_is_replaced_when_exported_and_refused_when_scripted():
    def run(self, x):
        z = self.body(x)
        return torch.as_strided_scatter(z, z[:, 0].sin(), (x.shape[0],), (3,), 1)

    def gradient(model):
        objective = camber.Objective(model, nn.CrossEntropyLoss(), (x, y))
        return flat(camber.collect(objective, camber.Gradient()))

    model, (x, y) = Net(run, body=mlp()).double(), classification()
    assert_near(gradient(torch.export.export(model, (x,)).module()), gradient(model))
    with pytest.raises(camber.CamberError, match="as_strided_scatter"):
        camber.exact_hessian(F.cross_entropy(model(x), y), list(model.parameters()))
    traced = torchscript().trace(model, x)
    with pytest.raises(camber.CamberError, match="as_strided_scatter"):
        gradient(traced)


def test_an_operation_without_a_second_derivative_is_named():
    x, y = classification()
    problem = Problem(mlp(), nn.MultiLabelMarginLoss(), (x, y[:, None].repeat(1, 3)))
    with pytest.raises(camber.CamberError, match="multilabel_margin_loss"):
        camber.Hessian(problem.objective()).to_dense()


def test_reentrant_checkpoint():
    body, batch = mlp(), classification()
    plain = Problem(body, nn.CrossEntropyLoss(), batch)
    model = Net(lambda s, x: checkpoint(s.body[1:], s.body[0](x), use_reentrant=True), body=body)
    objective = camber.Objective(model, plain.loss, batch)
    assert_near(camber.Hessian(objective).to_dense(), plain.hessian, 1e-7)
    assert_near(
        flat(camber.collect(objective, camber.SampleGradients()), 1), plain.sample_gradients
    )
    with pytest.raises(camber.CamberError, match="Checkpoint"):
        camber.exact_hessian(plain.loss(model(batch[0]), batch[1]), body.parameters())


class OnceOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    @once_differentiable
    def backward(ctx, cotangent):
        return cotangent * ctx.saved_tensors[0].cos()


class SavesAnIntermediate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x, x.sigmoid())
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, cotangent):
        x, gate = ctx.saved_tensors
        return cotangent * gate * (1 + x * (1 - gate))


class WithoutAGraph(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, cotangent):
        (x,) = ctx.saved_tensors
        gate = x.detach().sigmoid()
        return cotangent * gate * (1 + x * (1 - gate))


class Rectifier(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.relu()

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent * (ctx.saved_tensors[0] > 0)


def with_function(function, where, dtype=torch.float64):
    x, y = classification(50)
    if where == "loss":
        return Problem(
            mlp().to(dtype), lambda o, t: function.apply(o).square().mean(), (x.to(dtype), y)
        )
    model = Net(lambda s, x: s.body[2](function.apply(s.body[0](x))), body=mlp().to(dtype))
    return Problem(model, nn.CrossEntropyLoss(), (x.to(dtype), y))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("where", ["model", "loss"])
@pytest.mark.parametrize("function", [OnceOnly, SavesAnIntermediate, WithoutAGraph])
def test_a_function_that_autograd_cannot_follow_is_named(function, where, dtype):
    problem = with_function(function, where, dtype)
    calls = [
        lambda: camber.Hessian(problem.objective()).to_dense(),
        lambda: camber.collect(problem.objective(), camber.DiagHessian()),
        lambda: camber.exact_hessian(problem.value(*problem.run()), problem.parameters),
    ]
    if where == "loss":
        calls.append(lambda: camber.collect(problem.objective(), camber.DiagGGN()))
    else:  # first derivatives are enough
        diagonal = camber.collect(problem.objective(), camber.DiagGGN())
        assert_near(flat(diagonal), problem.ggn.diagonal(), 1e-5)
    for call in calls:
        with pytest.raises(camber.CamberError, match=function.__name__):
            call()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_sound_functions_pass(dtype):
    kinked = with_function(Rectifier, "model", dtype)
    dense = camber.Hessian(kinked.objective()).to_dense()
    kinked.model.double()
    kinked.batch = kinked.batch[0].double(), kinked.batch[1]
    assert_near(dense, kinked.hessian, 1e-5)
    smooth = zoo.make("custom_function")
    expected = smooth.hessian
    smooth.model.to(dtype)
    smooth.batch = smooth.batch[0].to(dtype), smooth.batch[1]
    assert_near(camber.Hessian(smooth.objective()).to_dense(), expected, 1e-5)


class MaskedRectifier(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward((x > 0).to(x))
        return x.relu()

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent * ctx.saved_tensors[0]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_functions_are_judged_alike_in_half_precision(autocast, dtype, seed, device):
    def product(function):
        torch.manual_seed(seed)
        model = Net(lambda s, x: s.body[2](function(s, s.body[0](x))), body=mlp(), s=torch.ones(5))
        problem = Problem(model.double(), nn.CrossEntropyLoss(), classification(50))
        vector, (x, y) = torch.randn(48), problem.batch
        expected, stored = problem.hessian_times(vector), torch.float32 if autocast else dtype
        objective = camber.Objective(model.to(stored), problem.loss, (x.to(stored), y))
        with torch.autocast(device.type, dtype, enabled=autocast):
            return camber.Hessian(objective) @ vector, expected

    assert_near(*product(lambda model, x: zoo.ScaledSine.apply(x, model.s)), 0.05)
    assert_near(*product(lambda model, x: MaskedRectifier.apply(x)), 0.05)
    for faulty in (SavesAnIntermediate, WithoutAGraph):
        with pytest.raises(camber.CamberError, match=faulty.__name__):
            product(lambda model, x, faulty=faulty: faulty.apply(x))


def test_a_faulty_function_matters_only_where_it_is_differentiated_twice():
    problem = with_function(WithoutAGraph, "model")
    loss, last = problem.value(*problem.run()), problem.parameters[2:]
    assert_near(camber.exact_hessian(loss, last), problem.hessian[25:, 25:], 1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_function_made_on_each_call_whose_saved_scale_cancels(dtype):
    def doubled(value):
        class Doubled(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.scale = 1 + x.abs()
                return 2 * x

            @staticmethod
            def backward(ctx, cotangent):
                return cotangent * ctx.scale * 2 / ctx.scale

        return Doubled.apply(value)

    model = Net(lambda s, x: s.body[1:](doubled(s.body[0](x))), body=mlp())
    x, y = classification(50)
    expected = Problem(model, nn.CrossEntropyLoss(), (x, y)).hessian
    objective = camber.Objective(model.to(dtype), nn.CrossEntropyLoss(), (x.to(dtype), y))
    assert_near(camber.Hessian(objective).to_dense(), expected, 1e-5)


def test_layer_norm_under_a_derivative_in_the_forward_pass():
    def run(self, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(self.body(x).sum(), x, create_graph=True)[0]

    body = nn.Sequential(nn.Linear(4, 5), nn.LayerNorm(5), nn.Tanh(), nn.Linear(5, 1, bias=False))
    problem = Problem(Net(run, body=body).double(), nn.CrossEntropyLoss(), classification())
    assert_near(camber.Hessian(problem.objective()).to_dense(), problem.hessian, 1e-6)


@pytest.mark.parametrize("kernel", [3, 32])  # one pixel looks contiguous in either layout
def test_group_norm_behind_a_frozen_convolution(kernel):
    layers = (
        nn.Conv2d(3, 16, kernel),
        nn.GroupNorm(4, 16),
        nn.AdaptiveMaxPool2d(1),
        nn.Conv2d(16, 3, 1),
    )
    model = nn.Sequential(*layers, nn.Flatten())
    model[0].requires_grad_(False)
    problem = Problem(
        model, nn.CrossEntropyLoss(), (torch.randn(64, 3, 32, 32), torch.randint(3, (64,)))
    )
    assert_near(
        flat(camber.collect(problem.objective(), camber.Gradient())), problem.gradient(), 1e-4
    )


@pytest.mark.parametrize("graph", ["yours", "scripted"])
@pytest.mark.parametrize(
    "norm",
    [
        lambda: nn.LayerNorm(4),
        lambda: nn.LayerNorm(4, elementwise_affine=False),
        lambda: nn.BatchNorm1d(4),
        lambda: nn.BatchNorm1d(4).eval(),
    ],
)
def test_a_fused_norm_under_a_gradient_penalty(norm, graph):
    def penalty(model, batch):
        x = batch[0].clone().requires_grad_()
        slopes = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return slopes[0].square().mean(), None

    model = nn.Sequential(nn.Linear(4, 4), norm(), nn.Tanh(), nn.Linear(4, 1, bias=False)).double()
    problem = Problem(model, lambda value, _: value, classification(), penalty)
    if graph == "yours":
        found = camber.exact_hessian(problem.run()[0], problem.parameters)
    else:
        scripted = torchscript().script(model)
        objective = camber.Objective(
            scripted,
            None,
            problem.batch,
            forward=lambda *args: penalty(*args)[0],
        )
        units = torch.eye(len(problem.gradient()), dtype=torch.float64)
        found = camber.Hessian(objective) @ units
    assert_near(found, problem.hessian, 1e-6)


def test_unpooling_counts_a_maximum_that_windows_share_once():
    def run(net, x):
        pooled, places = F.max_pool1d(net.first(x)[:, None], 3, 1, return_indices=True)
        return F.max_unpool1d(pooled, places, 3, 1)[:, 0]

    problem = Problem(
        Net(run, first=nn.Linear(4, 5)).double(), nn.CrossEntropyLoss(), classification()
    )
    gradient = flat(camber.collect(problem.objective(), camber.Gradient()))
    direction = torch.randn_like(gradient)
    change = problem.difference(lambda: problem.value(*problem.run()).detach(), direction)
    assert_near(gradient @ direction, change, 1e-6)
