"""`backward_hessian` against dense Hessians and against the recursion written out."""

import copy

import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch import nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

import camber
from camber import CamberError
from camber.hbp import backward_hessian
from tests.hbp import references as ref
from tests.hbp.references import close

RESIDUALS = ["exact", "zero", "clip", "abs"]


class Skip(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(3, 3), nn.Tanh())

    def forward(self, x):
        return x + self.inner(x)


class Plain(nn.Module):
    """Functions between modules, one of them in place and with its result unused."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.relu = nn.Linear(3, 4), nn.Linear(4, 2), nn.ReLU(True)
        self.unused = nn.Parameter(torch.ones(2))

    def forward(self, x):
        hidden = self.first(x)
        self.relu(hidden)
        return torch.sigmoid(self.second(F.softplus(hidden)))


def reused():
    layer, activation = nn.Linear(3, 3), nn.Tanh()
    return nn.Sequential(layer, activation, layer, activation, nn.Linear(3, 2))


MODULES = {
    "linear": (lambda: nn.Linear(3, 2), (2, 3)),
    "positions": (lambda: nn.Sequential(nn.Linear(3, 2), nn.ELU(inplace=True)), (2, 2, 3)),
    "conv": (lambda: nn.Conv2d(2, 2, 2, stride=2, padding=1), (2, 2, 3, 3)),
    "transposed": (lambda: nn.ConvTranspose1d(2, 2, 2), (2, 2, 2)),
    "max_pool": (lambda: nn.MaxPool2d(2, 1), (2, 1, 3, 3)),
    "avg_pool": (lambda: nn.AvgPool2d(2), (2, 1, 4, 2)),
    "pad": (lambda: nn.ReflectionPad1d(1), (2, 1, 3)),
    "identity": (nn.Identity, (2, 3)),
    "in_place": (lambda: nn.Sequential(nn.Flatten(), nn.SiLU(inplace=True)), (2, 2, 2)),
    "softmax": (lambda: nn.Softmax(1), (2, 3)),
    "batch_norm": (lambda: nn.Sequential(nn.BatchNorm1d(2), nn.Tanh()), (4, 2)),
    "layer_norm": (lambda: nn.LayerNorm(3), (2, 3)),
    "weight_norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)), (2, 3)),
    "nested": (lambda: nn.Sequential(Skip(), nn.Sequential(Skip(), nn.GELU())), (2, 3)),
    "plain": (Plain, (3, 3)),
    "reused": (reused, (2, 3)),
}


@pytest.mark.parametrize("name", MODULES)
def test_exact_hessians_of_any_module(name, monkeypatch):
    build, shape = MODULES[name]
    module, x = build().double(), torch.randn(shape).double()
    output = module(x.clone()).detach()
    root, gradient = torch.randn(2 * [output.numel()]).double(), torch.randn_like(output)

    def loss(z):
        return (z * gradient).sum() + (root @ (z - output).flatten()).square().sum() / 2

    step = backward_hessian(module, x, root.T @ root, output_gradient=gradient)
    ggn = backward_hessian(module, x, root.T @ root, residual="zero")
    found = {key: block.to_dense() for key, block in step.params.items()}
    dropped = {key: block.to_dense() for key, block in ggn.params.items()}
    in_input = step.input.to_dense()
    # PyTorch's fused kernel has a wrong second derivative.
    monkeypatch.setattr(torch, "_weight_norm", lambda v, g, _: g * v / v.norm(dim=1, keepdim=True))
    close(in_input, ref.square(lambda v: loss(module(v.clone())), x))
    close(step.input_gradient, ref.jacobian(lambda v: loss(module(v.clone())), x))
    torch.testing.assert_close(found, ref.hessian_blocks(module, x, loss))
    torch.testing.assert_close(dropped, ref.ggn_blocks(module, x, loss))


@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss(), nn.MSELoss(), F.smooth_l1_loss])
@pytest.mark.parametrize("residual", RESIDUALS)
def test_a_loss_keeps_its_hessian(loss, residual):
    x, target = torch.randn(3, 4).double(), torch.rand(3, 4).double()
    expected = ref.square(lambda z: loss(z, target), x)
    close(backward_hessian(loss, x, target=target, residual=residual).input, expected)
    step = backward_hessian(loss, x, target=target, residual=residual, average_input="mean")
    close(step.input, ref.sample_blocks(expected, 3).sum(0))


@pytest.mark.parametrize("build", [ref.mlp, ref.cnn])
@pytest.mark.parametrize("residual", RESIDUALS)
@pytest.mark.parametrize("averages", [(None, None), ("outer", "mean"), ("mean", "outer")])
@pytest.mark.slow
def test_sequences_follow_the_recursion(build, residual, averages):
    (model, x), (target, loss) = build(), ref.cross_entropy()
    matrix, blocks, _ = ref.recursion(model, x, loss, residual, *averages)
    options = {"residual": residual, "average_input": averages[0], "average_params": averages[1]}
    whole = nn.Sequential(*model, nn.CrossEntropyLoss())
    step = backward_hessian(whole, x, target=target, **options)
    close(step.input, matrix)
    assert list(step.params) == [name for name, _ in model.named_parameters()]
    for name, block in step.params.items():
        close(dense := block.to_dense(), blocks[name])
        assert residual == "exact" or torch.linalg.eigvalsh(dense)[0] > -1e-12


@pytest.mark.parametrize("average", [None, "outer", "mean"])
def test_steps_chain(average):
    (model, x), (target, loss) = ref.mlp(), ref.cross_entropy()
    options = {"residual": "abs", "average_input": average, "average_params": average}
    step = backward_hessian(nn.CrossEntropyLoss(), model(x), target=target, **options)
    for i in reversed(range(len(model))):
        gradient = step.input_gradient
        step = backward_hessian(
            model[i], model[:i](x), step.input, output_gradient=gradient, **options
        )
    matrix, blocks, _ = ref.recursion(model, x, loss, "abs", average, average)
    close(step.input, matrix)
    close(step.params["weight"], blocks["0.weight"])


@pytest.mark.parametrize("average", ["outer", "mean"])
def test_averages_through_modules_without_structure(average):
    model = nn.Sequential(nn.Linear(2, 3), nn.Flatten(), nn.LayerNorm(6), nn.Softmax(1)).double()
    x, (target, loss) = torch.randn(4, 2, 2).double(), ref.cross_entropy()
    matrix, blocks, _ = ref.recursion(model, x, loss, "exact", average, average)
    whole = nn.Sequential(*model, nn.CrossEntropyLoss())
    step = backward_hessian(whole, x, target=target, average_input=average, average_params=average)
    close(step.input, matrix)
    for name, block in step.params.items():
        close(block, blocks[name])


@pytest.mark.slow
@settings(max_examples=8)
@given(st.integers(1, 6), st.sampled_from([None, "outer"]))
def test_split_cuts_by_output_rows(split, average):
    (model, x), (target, _) = ref.mlp(), ref.cross_entropy()
    options = {"target": target, "average_input": average}
    whole = backward_hessian(model.append(nn.CrossEntropyLoss()), x, **options)
    cut = backward_hessian(model, x, split=split, **options)
    close(cut.input, whole.input.to_dense())
    for name in ("2.weight", "2.bias"):
        runs = getattr(cut.params[name], "runs", [cut.params[name].shape[0]])
        assert 1 + (split > 1) <= len(runs) <= split
        assert all(run % (sum(runs) // 5) == 0 for run in runs)
        mask = torch.block_diag(*(torch.ones(run, run) for run in runs))
        close(cut.params[name], whole.params[name].to_dense() * mask)


def test_the_output_hessian_may_be_a_function_or_an_operator():
    layer, x = nn.Linear(3, 2).double(), torch.randn(2, 3).double()
    expected = torch.block_diag(*2 * [3 * layer.weight.T @ layer.weight]).detach()
    operator = camber.as_operator(lambda v: 3 * v, 4, dtype=torch.float64)
    for hessian in (lambda v: 3 * v, operator, 3 * torch.eye(4).numpy()):
        close(backward_hessian(layer, x, hessian).input, expected)


def test_a_last_link_belongs_to_the_loss():
    (model, x), (target, loss) = ref.mlp(), ref.cross_entropy()
    whole = nn.Sequential(*model, nn.LogSoftmax(1), nn.NLLLoss())
    step = backward_hessian(whole, x, target=target, residual="zero")
    close(step.params["0.weight"], ref.ggn_blocks(model, x, loss)["0.weight"])


def test_an_integer_input_has_no_hessian():
    model, x = nn.Sequential(nn.Embedding(4, 3), nn.Tanh()).double(), torch.tensor([1, 3, 1, 0])
    target, loss = ref.cross_entropy()
    step = backward_hessian(nn.Sequential(*model, nn.CrossEntropyLoss()), x, target=target)
    assert step.input is None
    close(step.params["0.weight"], ref.hessian_blocks(model, x, loss)["0.weight"])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_nothing_of_the_user_changes(mode):
    model = nn.Sequential(nn.ReLU(True), nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.5))
    x = torch.randn(4, 3)
    before = (copy.deepcopy(model.state_dict()), x.clone(), torch.get_rng_state())
    with mode():
        step = backward_hessian(model, x, torch.eye(12), output_gradient=torch.ones(4, 3))
        dense = step.input.to_dense()
    torch.testing.assert_close(dense, dense.T, rtol=1e-4, atol=1e-4 * float(dense.abs().max()))
    torch.testing.assert_close((model.state_dict(), x, torch.get_rng_state()), before)
    assert all(p.grad is None for p in model.parameters())
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    model[1].weight.data += 1
    with pytest.raises(CamberError, match="changed"):
        step.params["1.bias"].to_dense()


class Once(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**2

    @staticmethod
    @once_differentiable
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


class Detached(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = 2 * x
        return x**2

    @staticmethod
    def backward(ctx, gradient):
        return ctx.slope.detach() * gradient


@pytest.mark.parametrize(
    ("module", "size", "options", "message"),
    [
        (nn.Softmax(1), 9, {"residual": "clip"}, "not defined for Softmax"),
        (nn.LayerNorm(3), 3, {"residual": "abs", "average_input": "mean"}, "not defined"),
        (nn.BatchNorm1d(3), 3, {"average_input": "outer"}, "mixes"),
        (nn.Tanh(), 9, {"output_gradient": None}, "needs output_gradient"),
        (nn.Tanh(), 9, {"output_gradient": torch.ones(3)}, "output_gradient must"),
        (nn.Tanh(), 3, {}, "must be 9 × 9"),
        (nn.Tanh(), 9, {"residual": "none"}, "residual must"),
        (nn.Tanh(), 9, {"split": 0}, "split must"),
        (nn.Tanh(), None, {"output_gradient": None}, "output_hessian is needed"),
        (nn.GRU(3, 3), 9, {}, "one tensor"),
        (Once.apply, 9, {}, "once_differentiable"),
        (Detached.apply, 9, {}, "finite differences"),
    ],
)
def test_refusals(module, size, options, message):
    options = {"output_gradient": torch.randn(3, 3), **options}
    with pytest.raises(CamberError, match=message):
        backward_hessian(module, torch.randn(3, 3), size and torch.eye(size), **options)


def test_a_dense_hessian_that_cannot_fit_is_refused():
    x = torch.zeros(1, 2_000_000)
    with pytest.raises(CamberError, match="memory"):
        backward_hessian(nn.MSELoss(), x, target=x, average_input="mean")
