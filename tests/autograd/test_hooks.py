"""Hooks, and backwards that write to their cotangent, act as they do in autograd."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import camber
from camber.compat.backpack import backpack, extend, extensions as ext
from tests.reference import Net, Problem, assert_near, classification, flat, mlp


def halve_weights(inputs, outputs):
    return *inputs[:2], None if inputs[2] is None else inputs[2] / 2


def halve_weights_in_place(inputs, outputs):
    if inputs[2] is not None:
        inputs[2].div_(2)


ALTERING = {
    "in place": lambda node: node.register_hook(halve_weights_in_place),
    "before": lambda node: node.register_prehook(lambda outputs: (outputs[0] / 2,)),
    "after": lambda node: node.register_hook(halve_weights),
    "on a view of the weight": lambda node: node.next_functions[2][0].register_hook(
        lambda inputs, outputs: (-inputs[0],)
    ),
}


def problem_with(add_hook):
    def run(self, x):
        hidden = self.body[0](x)
        if self.is_hooked and self.body[0].weight.requires_grad:
            add_hook(hidden.grad_fn)
        return self.body[1:](hidden)

    model = Net(run, body=mlp(), is_hooked=True)
    return Problem(model, nn.CrossEntropyLoss(), classification())


@pytest.mark.parametrize("name", ALTERING)
def test_a_hook_that_changes_gradients_counts(name):
    problem = problem_with(ALTERING[name])
    objective = problem.objective(4, 3)
    problem.model.is_hooked = False
    camber.collect(objective, camber.Variance())  # the same wiring, with rules
    problem.model.is_hooked = True
    samples, diagonal = camber.collect(objective, camber.SampleGradients(), camber.DiagGGN())
    assert_near(flat(samples, 1), problem.sample_gradients)
    assert_near(flat(diagonal), problem.ggn.diagonal())
    assert "hook" in str(camber.explain(objective))


def test_a_hook_that_only_watches_an_activation_leaves_the_rule():
    model = mlp()
    model[0].register_full_backward_hook(lambda module, inputs, outputs: None)
    model[1].register_forward_hook(
        lambda module, args, output: output.register_hook(print) and None
    )
    objective = camber.Objective(model, nn.CrossEntropyLoss(), classification())
    assert camber.collect(objective, camber.KFAC()).parts[0].kind == "kronecker"


def reversed_by_hook(x):
    x.register_hook(lambda cotangent: -2 * cotangent)
    return x


def reversed_in_place(x):
    def hook(cotangent):
        cotangent.mul_(-2)

    x.register_hook(hook)
    return x


class Overwriting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent.mul_(-2)


def reversed_plainly(x):
    return 3 * x.detach() - 2 * x


def reversal(reverse, place):
    """A model whose gradient is reversed at one place."""

    def run(self, x):
        def at(name, tensor):
            return reverse(tensor) if name == place and tensor.requires_grad else tensor

        first, _, last = self.body
        weight = at("view", at("derived weight", 2 * first.weight).T)
        hidden = at("layer", x @ weight) + first.bias
        return at("output", last(hidden.sin()))

    torch.manual_seed(0)
    return Net(run, body=mlp())


def twins(reverse, place, loss=F.mse_loss):
    """That problem, and the same one without hooks or custom functions."""
    batch = classification()[0], torch.randn(7, 3, dtype=torch.float64)
    terms = partial(loss, reduction="none")
    return (
        Problem(reversal(f, place), loss, batch, terms=terms) for f in (reverse, reversed_plainly)
    )


PLACES = ["derived weight", "view", "layer", "output"]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("reverse", [reversed_by_hook, reversed_in_place, Overwriting.apply])
def test_a_reversed_gradient_counts_once(reverse, place):
    problem, plain = twins(reverse, place)
    objective = problem.objective(4, 3)
    wanted = camber.Gradient(), camber.SampleGradients(), camber.DiagGGN()
    gradient, samples, diagonal = camber.collect(objective, *wanted)
    assert_near(flat(gradient), plain.gradient())
    assert_near(flat(samples, 1), plain.sample_gradients)
    assert_near(flat(diagonal), plain.ggn.diagonal())
    assert_near(camber.GGN(objective) @ plain.gradient(), plain.ggn @ plain.gradient())


@pytest.mark.parametrize("reverse", [reversed_by_hook, Overwriting.apply])
def test_a_gradient_reversed_by_the_loss_counts_once(reverse):
    def loss(f):
        return lambda output, target, **options: F.huber_loss(f(output), target, **options)

    problem, plain = twins(reverse, None, loss(reversed_plainly))
    problem.loss = loss(lambda x: reverse(x) if x.requires_grad else x)
    samples = camber.collect(problem.objective(), camber.SampleGradients())
    assert_near(flat(samples, 1), plain.sample_gradients)


def test_a_hooked_layer_keeps_its_kronecker_factors():
    found, expected = (
        camber.collect(problem.objective(), camber.KFLR())
        for problem in twins(reversed_by_hook, "output")
    )
    assert found.parts[2].kind == "kronecker"
    assert_near(found.to_dense(), expected.to_dense())


def batch_gradients(problem):
    loss = extend(nn.MSELoss())(extend(problem.model)(problem.batch[0]), problem.batch[1])
    with backpack(ext.BatchGrad()):
        loss.backward()
    return torch.cat([p.grad_batch.flatten(1) for p in problem.parameters], 1)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("reverse", [reversed_by_hook, Overwriting.apply])
def test_a_reversed_gradient_counts_once_on_a_graph_of_yours(reverse, place):
    problem, plain = twins(reverse, place)
    assert_near(7 * batch_gradients(problem), plain.sample_gradients)


@pytest.mark.parametrize("place", ["layer", "output"])
def test_a_hook_that_overwrites_a_needed_cotangent_is_refused_on_a_graph_of_yours(place):
    problem, _ = twins(reversed_in_place, place)
    with pytest.raises(camber.CamberError, match="return a new tensor"):
        batch_gradients(problem)


def test_hessian_backpropagation_refuses_a_hook_at_a_cut():
    model = mlp()
    model[0].register_forward_hook(lambda module, args, output: reversed_by_hook(output))
    objective = camber.Objective(model, nn.CrossEntropyLoss(), classification())
    with pytest.raises(camber.CamberError, match="hook changes the gradient"):
        camber.collect(objective, camber.KFRA())
