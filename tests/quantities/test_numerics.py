import copy

import pytest
import torch
from torch import nn

import camber
from tests import zoo
from tests.reference import Net, Problem, assert_near, classification, cut, flat, mlp


@pytest.mark.parametrize("shape", [(200, 3), (200, 2, 3)])
@pytest.mark.parametrize("micro_batch", [None, 30])
def test_variance_where_the_mean_dwarfs_the_spread(shape, micro_batch):
    model = nn.Linear(3, 2)
    batch = 1 + 1e-4 * torch.randn(shape), torch.full((*shape[:-1], 2), 10.0)
    objective = camber.Objective(model, nn.MSELoss(), batch, micro_batch=micro_batch)
    variance = camber.collect(objective, camber.Variance())["weight"].flatten()
    exact = Problem(copy.deepcopy(model).double(), nn.MSELoss(), tuple(t.double() for t in batch))
    assert (variance >= 0).all()
    assert_near(variance, exact.sample_gradients.var(0, correction=0)[:6], 1e-2)


@pytest.mark.slow
def test_bfloat16_over_a_thousand_batches():
    model, (x, y) = mlp().bfloat16(), classification(2)
    data = [(x.bfloat16(), y)] * 1000
    objective = camber.Objective(model, nn.CrossEntropyLoss(), data, micro_batch=2)
    exact = Problem(copy.deepcopy(model).double(), nn.CrossEntropyLoss(), (data[0][0].double(), y))
    gradient, second = camber.collect(objective, camber.Gradient(), camber.SecondMoment())
    assert flat(gradient).dtype == torch.float32
    assert_near(flat(gradient), exact.gradient(), 0.02)
    assert_near(flat(second), exact.sample_gradients.square().mean(0), 0.03)
    assert_near(camber.Hessian(objective) @ torch.ones(43), exact.hessian.sum(1), 0.03)


@pytest.mark.parametrize("where", ["around the call", "in the model"])
def test_autocast(where, device):
    def run(self, x):
        with torch.autocast(device.type, torch.bfloat16):
            return self.body(x)

    exact = Problem(mlp(), nn.CrossEntropyLoss(), classification())
    body, (x, y) = copy.deepcopy(exact.model).float(), exact.batch
    model = Net(run, body=body) if where == "in the model" else body
    objective = camber.Objective(model, exact.loss, cut((x.float(), y), 4, 3))
    with torch.autocast(device.type, torch.bfloat16, enabled=where == "around the call"):
        variance, diagonal, kfac = camber.collect(
            objective, camber.Variance(), camber.DiagGGN(), camber.KFAC()
        )
        product = camber.Hessian(objective) @ torch.ones(43)
        assert all(path.fast for path in camber.explain(objective).values())
    assert kfac.dtype == torch.float32
    assert_near(flat(variance), exact.sample_gradients.var(0, correction=0), 0.05)
    assert_near(flat(diagonal), exact.ggn.diagonal(), 0.05)
    assert_near(product, exact.hessian.sum(1), 0.05)


def test_a_long_exact_job_says_so_at_the_start():
    tokens = torch.randint(20_000, (2, 500))
    model = nn.Sequential(nn.Embedding(20_000, 2), nn.Linear(2, 20_000))
    with pytest.raises(camber.CamberWarning, match=r"hours.*samples=1"):
        camber.collect(
            camber.Objective(model, camber.CausalLMLoss(), (tokens, tokens)), camber.DiagGGN()
        )


def test_indices_keep_their_order_and_repeats():
    problem = Problem(mlp(), nn.CrossEntropyLoss(), classification())
    rows = camber.collect(problem.objective(4, 3), camber.SampleGradients([5, 0, 5]))
    assert_near(flat(rows, 1), problem.sample_gradients[[5, 0, 5]])
    with pytest.raises(camber.CamberError, match="7 samples"):
        camber.collect(problem.objective(), camber.SampleGradients([7]))


def test_many_samples_are_told_apart():
    problem = zoo.make("siamese_halves")
    problem.batch = torch.randn(300, 2, 4).double(), torch.randint(3, (300,))
    assert_near(
        flat(camber.collect(problem.objective(), camber.SampleGradients()), 1),
        problem.sample_gradients,
    )


def test_a_gradient_that_is_not_finite_is_an_error():
    model = Net(lambda self, x: (self.body(x) * 0).sqrt(), body=mlp())
    with pytest.raises(camber.CamberError, match="not finite"):
        camber.collect(
            camber.Objective(model, nn.CrossEntropyLoss(), classification()), camber.Variance()
        )


@pytest.mark.parametrize("flatten", ["view", "strides"])
@pytest.mark.slow
def test_large_images_run_in_any_layout(flatten):
    def run(self, x):
        hidden = self.body(x)
        return self.head(
            hidden.view(len(x), -1)
            if flatten == "view"
            else hidden.as_strided((len(x), 32), (32, 1))
        )

    body = nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 8, 3),
        nn.MaxPool2d(31),
    )
    model = Net(run, body=body, head=nn.Linear(32, 3)).double().eval()
    problem = Problem(
        model, nn.CrossEntropyLoss(), (torch.randn(24, 1, 64, 64).double(), torch.randint(3, (24,)))
    )
    vector = torch.randn(len(problem.gradient()), dtype=torch.float64)
    gradient, variance = camber.collect(problem.objective(), camber.Gradient(), camber.Variance())
    assert_near(flat(gradient), problem.gradient())
    alone = [
        Problem(model, problem.loss, sample).gradient() for sample in cut(problem.batch, *[1] * 24)
    ]
    assert_near(flat(variance), torch.stack(alone).var(0, correction=0))
    slope = torch.autograd.grad(
        problem.value(*problem.run()), problem.parameters, create_graph=True
    )
    assert_near(
        camber.Hessian(problem.objective()) @ vector,
        problem.slope(torch.cat([g.flatten() for g in slope]) @ vector),
    )
    plain = camber.GGN(problem.objective(*[2] * 12)) @ vector  # too small to be tuned
    assert_near(camber.GGN(problem.objective()) @ vector, plain)


@pytest.mark.parametrize("name", ["norm_layers", "lstm", "cross_attention_with_learned_queries"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_models_in_half_precision(name, dtype):
    exact, problem = zoo.make(name), zoo.make(name)
    problem.model.to(dtype)
    problem.batch = problem.batch[0].to(dtype), problem.batch[1]
    objective, vector = problem.objective(2, 3), torch.randn(len(exact.ggn)).double()
    second = camber.collect(objective, camber.SecondMoment())
    assert_near(flat(second), exact.sample_gradients.square().mean(0), 0.1)
    assert_near(camber.GGN(objective) @ vector, exact.ggn @ vector, 0.1)
    assert_near(camber.Hessian(objective) @ vector, exact.hessian_times(vector), 0.1)


@pytest.mark.parametrize("seed", range(5))
def test_checks_allow_for_a_models_own_casts(seed, device):
    def run(self, x):
        with torch.autocast(device.type, torch.bfloat16):
            return self.body(x).float()

    def forward(model, batch):
        return (model(batch[0]) - batch[0][:, :3]).square().sum()

    torch.manual_seed(seed)
    exact = Problem(mlp(), nn.MSELoss(reduction="sum"), None)
    x = torch.randn(12, 4)
    exact.batch = x.double(), x[:, :3].double()
    model = Net(run, body=copy.deepcopy(exact.model).float())
    objective = camber.Objective(model, None, cut((x,), 7, 5), forward=forward)
    assert_near(camber.Hessian(objective) @ torch.ones(43), exact.hessian.sum(1), 0.05)
