"""Models on which PyTorch's own higher derivatives are wrong or missing, against differences."""

import copy
import os
import shutil
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.cpp_extension import load_inline

import camber
from tests.reference import Net, Problem, assert_near, by_products, classification, flat, mlp
from tests.versions import torchscript

CROSS_ENTROPY = nn.CrossEntropyLoss()
NORMS = {
    "layer": lambda: nn.LayerNorm(4),
    "group": lambda: nn.GroupNorm(1, 2),
    "instance": lambda: nn.InstanceNorm1d(2),
}


def normed(name):
    body = [nn.Linear(4, 8), nn.Unflatten(1, (2, 4)), NORMS[name](), nn.Flatten(), nn.Tanh()]
    return nn.Sequential(*body, nn.Linear(8, 1)).double()


def input_gradient(model, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0]


def assert_derivatives(objective, problem, value):
    """The slope and the curvature along one direction, from the values alone."""
    direction = torch.randn(objective.layout.size).double()
    start = nn.utils.parameters_to_vector(problem.parameters).detach()
    step, values = 1e-4, []
    for sign in (1, -1, 0):
        nn.utils.vector_to_parameters(start + sign * step * direction, problem.parameters)
        values.append(value().detach())
    above, below, here = values
    gradient = flat(camber.collect(objective, camber.Gradient()))
    assert_near(gradient @ direction, (above - below) / (2 * step), 1e-4)
    curvature = direction @ (camber.Hessian(objective) @ direction)
    assert_near(curvature, (above + below - 2 * here) / step**2, 1e-4)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("where", ["penalty", "reverse mode", "forward mode"])
def test_a_derivative_through_a_norm_layer(norm, where):
    model, x, y = normed(norm), torch.randn(6, 4).double(), torch.randn(6, 1).double()
    outputs = {
        "penalty": lambda: model(x),
        "reverse mode": lambda: input_gradient(model, x)[:, :1],
        "forward mode": lambda: torch.func.jvp(model, (x,), (torch.ones_like(x),))[1],
    }[where]

    def penalty(model):
        return input_gradient(model, x).square().mean() if where == "penalty" else 0.0

    def forward(model, batch):
        if where == "forward mode":
            return torch.func.jvp(model, batch[:1], (torch.ones_like(batch[0]),))[1], batch[1]
        return input_gradient(model, batch[0])[:, :1], batch[1]

    options = {"penalty": penalty} if where == "penalty" else {"forward": forward}
    problem = Problem(model, nn.MSELoss(), (x, y))
    objective = problem.objective(**options)
    assert_derivatives(objective, problem, lambda: F.mse_loss(outputs(), y) + penalty(model))


def own_attention_kernel(self, x):
    heads = self.body(x).view(-1, 1, 2, 2)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        return F.scaled_dot_product_attention(heads, heads, heads).flatten(1)


def fourier_filter(self, x):
    return torch.fft.irfft(torch.fft.rfft(x * self.scale) * torch.view_as_complex(self.filter), 4)


def weight_normed():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(4, 5))
    model = nn.Sequential(layer, nn.Tanh(), nn.Linear(5, 3)).double()
    return torchscript().trace(model, torch.randn(2, 4).double())


MODELS = {
    "logcumsumexp": lambda: Net(lambda s, x: s.body(x).logcumsumexp(1), body=mlp()),
    "own attention kernel": lambda: Net(own_attention_kernel, body=mlp(outputs=4)),
    "complex view": lambda: Net(fourier_filter, scale=torch.ones(1), filter=torch.randn(3, 2)),
    "traced weight norm": weight_normed,
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", MODELS)
def test_products(name):
    problem = Problem(MODELS[name]().double(), CROSS_ENTROPY, classification())
    objective, gradients = problem.objective(), problem.sample_gradients
    assert_near(camber.Hessian(objective).to_dense(), problem.hessian, 1e-6)
    assert_near(by_products(camber.GGN(objective)), problem.ggn)
    assert_near(camber.EmpiricalFisher(objective).to_dense(), gradients.T @ gradients / 7)


def test_the_hessian_at_coinciding_points_is_refused():
    x, y = classification()
    model = Net(lambda s, x: -(torch.cdist(x, s.centres) ** 2), centres=x[:3].clone())
    with pytest.raises(camber.CamberError, match=r"cdist|distance"):
        camber.Hessian(camber.Objective(model, CROSS_ENTROPY, (x, y))).to_dense()


@pytest.mark.parametrize("name", ["UpsampleTanh", "MaxPoolTanh", "Relu", "FrozenBatchNormTanh"])
def test_a_custom_function_is_not_judged_by_its_name(name):
    def forward(context, x):
        context.save_for_backward(x)
        return x.tanh()

    def backward(context, cotangent):
        return cotangent * (1 - context.saved_tensors[0].tanh() ** 2)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function = type(name, (torch.autograd.Function,), methods)
    model = mlp(lambda: Net(lambda _, x: function.apply(x)))
    problem = Problem(model, CROSS_ENTROPY, classification())
    found = camber.collect(problem.objective(), camber.DiagHessian())
    assert_near(flat(found), problem.hessian.diagonal(), 1e-6)


def test_group_norm_on_a_batch_of_one():
    def run(self, x):
        hidden = self.inner(x)
        return self.norm((hidden @ hidden.mT).softmax(-1) @ hidden).mean(1)

    model = Net(run, inner=nn.Linear(4, 4), norm=nn.GroupNorm(1, 4)).double()
    batch = torch.randn(3, 4, 4).double(), torch.randint(4, (3,))
    problem = Problem(model, CROSS_ENTROPY, batch)
    found = camber.collect(problem.objective(2, 1), camber.DiagHessian())
    assert_near(flat(found), problem.hessian.diagonal(), 1e-6)


def test_a_renormalised_table_that_is_used_twice():
    model = Net(lambda s, x: s.table(x) @ s.table.weight.T, table=nn.Embedding(5, 4, max_norm=1))
    batch = torch.tensor([0, 0, 1, 3]), torch.tensor([1, 2, 4, 0])
    expected = Problem(copy.deepcopy(model.double()), CROSS_ENTROPY, batch).gradient()
    found = camber.collect(camber.Objective(model, CROSS_ENTROPY, batch), camber.Gradient())
    assert_near(flat(found), expected)


def test_a_divisor_whose_square_overflows_half_precision():
    def problem(dtype):
        model = Net(lambda s, x: x / s.scale, scale=torch.full((3,), 300.0)).to(dtype)
        return Problem(model, nn.CrossEntropyLoss(reduction="sum"), (x.to(dtype), y))

    x, y = (300 * torch.randn(6, 3)).half(), torch.randint(3, (6,))
    found = camber.collect(problem(torch.half).objective(), camber.SampleGradients())
    assert_near(flat(found, 1), problem(torch.double).sample_gradients, 1e-2)


@pytest.mark.parametrize("bound", [0.05, 0.001])
def test_a_clipping_hook_sees_the_cotangents_of_the_mean(bound):
    def run(self, x):
        hidden = self.first(x)
        hidden.register_hook(lambda gradient: gradient.clamp(-bound, bound))
        return self.head(hidden)

    model = Net(run, first=nn.Linear(4, 5), head=nn.Linear(5, 3)).double()
    problem = Problem(model, CROSS_ENTROPY, classification(64))
    found = camber.collect(problem.objective(32, 32), camber.Gradient())
    assert_near(flat(found), problem.gradient())
    with pytest.raises(camber.CamberError, match="not linear"):
        camber.GGN(problem.objective()).to_dense()


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("is_linear", [True, False])
def test_a_full_backward_hook_counts_if_it_is_linear(is_linear):
    change = torch.neg if is_linear else partial(torch.clamp, min=-1e-3, max=1e-3)
    problem = Problem(mlp(), CROSS_ENTROPY, classification())
    problem.model[2].register_full_backward_hook(lambda _, inputs, outputs: (change(inputs[0]),))
    with nullcontext() if is_linear else pytest.raises(camber.CamberError, match="not linear"):
        found = camber.collect(problem.objective(), camber.DiagGGN())
        assert_near(flat(found), problem.ggn.diagonal())


def test_a_hook_on_a_weight_that_acts_only_on_large_gradients():
    def run(self, x):
        weight = self.weight * 0.01
        weight.register_hook(lambda g: g.clamp(-20, 20) if g.abs().max() > 20 else None)
        return x @ weight.T

    x, y = classification()
    model = Net(run, weight=torch.randn(3, 4)).double()
    problem = Problem(model, nn.CrossEntropyLoss(reduction="sum"), (100 * x, y))
    found = camber.collect(problem.objective(), camber.SampleGradients())
    assert_near(flat(found, 1), problem.sample_gradients)


def test_a_model_that_branches_on_the_flag_of_an_activation():
    def run(self, x):
        hidden = self.body[:2](x)
        return self.body[2](2 * hidden if hidden.requires_grad else hidden)

    problem = Problem(Net(run, body=mlp()), CROSS_ENTROPY, classification())
    assert_near(camber.collect(problem.objective(), camber.Loss()), problem.value(*problem.run()))
    head = flat(camber.collect(problem.objective(params="body.2.*"), camber.Gradient()))
    assert_near(head, problem.gradient()[-len(head) :])


def test_an_inner_loop_over_the_trainable_parameters():
    def adapted(model, batch):
        trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
        outputs = []
        for support, labels, query, _ in zip(*batch, strict=True):
            inner = CROSS_ENTROPY(model(support), labels)
            steps = torch.autograd.grad(inner, list(trainable.values()), create_graph=True)
            moved = {n: p - 0.3 * g for (n, p), g in zip(trainable.items(), steps, strict=True)}
            outputs.append(torch.func.functional_call(model, moved, query))
        return torch.cat(outputs), batch[3].flatten()

    tasks = torch.randn(3, 5, 4).double(), torch.randint(3, (3, 5))
    problem = Problem(mlp(), CROSS_ENTROPY, (*tasks, tasks[0].cos(), tasks[1]), adapted)
    loss, rows = camber.collect(problem.objective(), camber.Loss(), camber.SampleGradients())
    assert_near(loss, problem.value(*problem.run()).detach())
    assert_near(flat(rows, 1), problem.sample_gradients)
    head = flat(camber.collect(problem.objective(params="2.*"), camber.Gradient()))
    assert_near(head, problem.gradient()[-len(head) :])


@pytest.mark.parametrize("kind", [camber.Hessian, camber.GGN, camber.EmpiricalFisher])
def test_a_quadratic_form_has_its_whole_gradient(kind):
    operator = kind(Problem(mlp(), CROSS_ENTROPY, classification()).objective(4, 3))
    vector, scale = torch.randn(operator.shape[0]).double(), torch.tensor(2.0).double()
    leaves = vector.requires_grad_(), scale.requires_grad_()
    found = torch.autograd.grad(vector @ ((scale * operator) @ vector), leaves)
    product = operator.to_dense() @ vector.detach()
    assert_near(found[0], 4 * product)
    assert_near(found[1], vector.detach() @ product)


def test_a_product_on_a_computed_loss_has_its_gradient_in_the_vector():
    x, vector = torch.randn(2, 3).double().requires_grad_().unbind()
    (product,) = camber.hessian_vector_product(x.sin().sum(), x, vector)
    assert_near(torch.autograd.grad(vector @ product, vector)[0], -2 * x.sin() * vector)


def test_a_computed_loss_ignores_hooks_on_parameters_and_notices_a_step():
    x = torch.randn(3).double().requires_grad_()
    x.register_hook(lambda gradient: 2 * gradient)
    loss = x.sin().sum()
    assert_near(camber.exact_hessian(loss, x), torch.diag(-x.sin()))
    x.detach().add_(1)
    with pytest.raises(camber.CamberError, match="written to since"):
        camber.exact_hessian(loss, x)


OPAQUE_TANH = """
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>
namespace ag = torch::autograd;

struct OpaqueTanh : ag::Function<OpaqueTanh> {
  static at::Tensor forward(ag::AutogradContext* context, at::Tensor x) {
    context->save_for_backward({x.cosh().pow(-2)});
    return x.tanh();
  }
  static ag::variable_list backward(ag::AutogradContext* context, ag::variable_list cotangents) {
    return {context->get_saved_variables()[0].mul(cotangents[0])};
  }
};

TORCH_LIBRARY(camber_tests, library) {
  library.def("opaque_tanh", [](at::Tensor x) { return OpaqueTanh::apply(x); });
}
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_a_cpp_function_that_saves_its_slope_has_no_hessian(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)  # for ninja
    options = {"is_python_module": False, "no_implicit_headers": True, "extra_cflags": ["-O0"]}
    load_inline("opaque_tanh", OPAQUE_TANH, build_directory=str(tmp_path), **options)
    model = mlp(lambda: Net(lambda _, x: torch.ops.camber_tests.opaque_tanh(x)))
    problem = Problem(model, CROSS_ENTROPY, classification())
    assert_near(by_products(camber.GGN(problem.objective())), problem.ggn)
    with pytest.raises(camber.CamberError, match="OpaqueTanh"):
        camber.Hessian(problem.objective()).to_dense()
