"""A call leaves no trace, and copes with the state that it finds."""

import copy
import gc
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import camber
from tests.reference import Net, Problem, assert_near, classification, flat, mlp
from tests.versions import torchscript

CALLS = {
    "product": lambda objective: camber.Hessian(objective) @ torch.ones(objective.layout.size),
    "collect": lambda objective: camber.collect(objective, camber.Variance(), camber.KFAC()),
    "explain": camber.explain,
}


def state(model):
    return (
        {name: value.tolist() for name, value in model.state_dict().items()},
        [
            (p.requires_grad, None if p.grad is None else p.grad.tolist())
            for p in model.parameters()
        ],
        [
            (m.training, sorted(vars(m)), len(m._forward_hooks) + len(m._forward_pre_hooks))
            for m in model.modules()
        ],
        torch.get_rng_state().tolist(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
    )


@pytest.mark.filterwarnings("ignore:The model draws random numbers")
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("failure", [None, RuntimeError, KeyboardInterrupt])
def test_nothing_changes(call, failure):
    def run(self, x):
        self.last = x.mul_(2) * random.random() * np.random.rand()
        output = self.body(self.last + self.table(torch.zeros(len(x), dtype=torch.long)))
        if failure:
            raise failure("stop")
        return output

    body = nn.Sequential(
        nn.utils.spectral_norm(nn.Linear(4, 5)), nn.BatchNorm1d(5), nn.Dropout(), nn.Linear(5, 3)
    )
    model = Net(run, body=body, table=nn.Embedding(1, 4, max_norm=0.1)).double()
    body[3].weight.grad = torch.ones(3, 5).double()
    body[3].bias.requires_grad_(False)
    batch = classification()
    before, data = state(model), batch[0].clone()
    objective = camber.Objective(model, nn.CrossEntropyLoss(), batch, coupled="approximate")
    if failure:
        with pytest.raises(failure, match="stop"):
            CALLS[call](objective)
    else:
        CALLS[call](objective)
    assert state(model) == before
    assert torch.equal(batch[0], data)


@pytest.mark.parametrize("kind", [np.random.MT19937, np.random.Philox, np.random.PCG64])
def test_numpy_goes_on_with_any_generator(kind):
    problem = Problem(mlp(), nn.CrossEntropyLoss(), classification())
    camber.collect(problem.objective(), camber.Gradient())
    usual = np.random.get_bit_generator()
    expected = np.random.RandomState(kind(1)).normal(size=4)  # they come in pairs
    np.random.set_bit_generator(kind(1))
    try:
        first = np.random.normal()
        camber.collect(problem.objective(), camber.Gradient())
        assert [first, *np.random.normal(size=3)] == list(expected)
    finally:
        np.random.set_bit_generator(usual)


def test_dropout_is_one_matrix_with_one_warning():
    model = nn.Sequential(nn.Linear(4, 5), nn.Dropout(), nn.Linear(5, 3)).double()
    problem = Problem(model, nn.CrossEntropyLoss(), classification())
    objective = problem.objective(4, 3, memory=15_000)
    with pytest.warns(camber.CamberWarning, match="dropout") as caught:
        matrices = [camber.GGN(objective).to_dense() for _ in range(2)]
    assert len(caught) == 1
    assert torch.equal(*matrices)
    assert_near(flat(camber.collect(objective, camber.DiagGGN())), matrices[0].diagonal())
    with pytest.warns(camber.CamberWarning):
        assert not torch.equal(camber.GGN(problem.objective(4, 3, seed=1)).to_dense(), matrices[0])


@pytest.mark.parametrize("width", [5, 20_000])
@pytest.mark.parametrize("change", ["step", "data", "negate", "swap", "replace", "mode"])
def test_a_stale_operator_raises(change, width):
    model = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 3))
    operator = camber.Hessian(
        camber.Objective(model, nn.CrossEntropyLoss(), (torch.randn(3, 4), torch.arange(3)))
    )
    vector, weight = torch.ones(operator.shape[0]), model[0].weight
    operator @ vector
    with torch.no_grad():
        {
            "step": lambda: weight.add_(1e-4),
            "data": lambda: weight.data[3, 1].add_(1e-3),
            "negate": weight.data.neg_,
            "swap": lambda: weight.data.copy_(weight.flip(0)),
            "replace": lambda: setattr(model[0], "weight", nn.Parameter(weight.clone())),
            "mode": model.eval,
        }[change]()
    with pytest.raises(camber.CamberError, match="changed"):
        operator @ vector


def test_writing_the_same_values_keeps_an_operator_valid():
    problem = Problem(mlp(), nn.CrossEntropyLoss(), classification())
    operator = camber.Hessian(problem.objective())
    first = operator.to_dense()
    problem.model.load_state_dict(copy.deepcopy(problem.model.state_dict()))
    assert_near(operator.to_dense(), first)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_inside_no_grad(context):
    problem = Problem(mlp(), nn.CrossEntropyLoss(), classification())
    with context():
        batch = tuple(tensor.clone() for tensor in problem.batch)
        objective = camber.Objective(problem.model, problem.loss, batch)
        dense = camber.Hessian(objective).to_dense()
        diagonal, _ = camber.collect(objective, camber.DiagGGN(), camber.EKFAC())
    assert_near(dense, problem.hessian, 1e-7)
    assert_near(flat(diagonal), problem.ggn.diagonal())


def test_gradient_hooks_do_not_enter_and_stay():
    problem = Problem(mlp(), nn.CrossEntropyLoss(), classification())
    expected = problem.gradient()
    problem.model[0].weight.register_hook(torch.zeros_like)
    assert_near(flat(camber.collect(problem.objective(), camber.Gradient())), expected)
    assert not problem.gradient()[:20].any()


@pytest.mark.slow
def test_compiled_model():
    problem = Problem(mlp(), nn.CrossEntropyLoss(), classification())
    objective = camber.Objective(torch.compile(problem.model), problem.loss, problem.batch)
    assert_near(camber.Hessian(objective).to_dense(), problem.hessian, 1e-7)
    assert_near(
        flat(camber.collect(objective, camber.SampleGradients()), 1), problem.sample_gradients
    )


def test_graphs_and_models_are_freed_without_the_collector():
    problem, outputs = Problem(mlp(), nn.CrossEntropyLoss(), classification()), []
    problem.model[1].register_forward_hook(
        lambda m, i, out: outputs.append(weakref.ref(out.untyped_storage()))
    )
    gc.disable()
    try:
        for loss in (problem.loss, lambda output, target: output.square().mean()):
            problem.loss = loss
            for kind in (camber.Hessian, camber.GGN):
                kind(problem.objective(4, 3)) @ torch.ones(43)
            camber.collect(
                problem.objective(4, 3), camber.Variance(), camber.DiagHessian(), camber.EKFAC()
            )
        assert not any(reference() for reference in outputs)
    finally:
        gc.enable()
    model = weakref.ref(problem.model)
    del problem
    gc.collect()
    assert model() is None


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_traced_model():
    problem = Problem(mlp(), nn.CrossEntropyLoss(), classification())
    objective = camber.Objective(
        torchscript().trace(problem.model, problem.batch[0]), problem.loss, problem.batch
    )
    assert_near(flat(camber.collect(objective, camber.DiagGGN())), problem.ggn.diagonal())


def test_a_forward_pass_that_overwrites_a_weight_is_undone():
    def run(self, x):
        self.body[0].weight.data = self.body[0].weight.data.renorm(2, 0, 0.1)
        return self.body(x)

    problem = Problem(Net(run, body=mlp()), nn.CrossEntropyLoss(), classification())
    before = state(problem.model)
    twin = copy.deepcopy(problem)
    assert_near(flat(camber.collect(problem.objective(), camber.Gradient())), twin.gradient())
    assert state(problem.model) == before
