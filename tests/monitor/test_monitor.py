"""`preconditioned` and `Monitor`, against dense float64 matrices and the optimizers' own steps."""

import copy
import io
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, hessian, jacrev
from torch.optim import SGD, Adagrad, Adam, AdamW, RMSprop
from torch.utils.data import DataLoader, TensorDataset

import camber
from tests.optim.problems import batch, classifier, same


def vector(tensors):
    return torch.cat([x.detach().flatten() for x in tensors])


class Problem:
    def __init__(self):
        self.model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)).double()
        self.x, self.y = batch(0)[0].double(), batch(0)[1]
        self.objective = camber.Objective(self.model, F.cross_entropy, (self.x, self.y))

    def losses(self, theta):
        output = functional_call(self.model, self.objective.layout.unflatten(theta), self.x)
        return F.cross_entropy(output, self.y, reduction="none")

    def hessian(self):
        return hessian(lambda theta: self.losses(theta).mean())(vector(self.model.parameters()))

    def step(self, optimizer):
        """Returns the step over the gradient, which is lr / P without momentum."""
        before = vector(self.model.parameters())
        self.model.zero_grad()
        F.cross_entropy(self.model(self.x), self.y).backward()
        optimizer.step()
        gradient = vector(p.grad for p in self.model.parameters())
        return (before - vector(self.model.parameters())) / gradient


@pytest.mark.parametrize(
    "build",
    [
        SGD,
        partial(Adam, betas=(0.0, 0.9), eps=1e-3),
        partial(Adam, betas=(0.0, 0.1), amsgrad=True),
        partial(AdamW, betas=(0.0, 0.99), weight_decay=0),
        RMSprop,
        partial(RMSprop, centered=True, alpha=0.7),
        partial(Adagrad, initial_accumulator_value=0.1),
    ],
)
def test_p_is_what_the_optimizer_divides_by(build):
    problem = Problem()
    first, last = problem.model[0], problem.model[2]
    groups = [{"params": first.weight, "lr": 0.01}, {"params": last.parameters()}]
    optimizer = build(groups, lr=0.04)
    roots = [(problem.step(optimizer) / 0.04).sqrt() for _ in range(3)][-1]
    A = camber.preconditioned(camber.Hessian(problem.objective), optimizer)
    torch.testing.assert_close(A.to_dense(), roots[:, None] * problem.hessian() * roots)


@pytest.mark.parametrize(
    "build",
    [
        SGD,
        partial(SGD, momentum=0.9),
        partial(SGD, momentum=0.5, dampening=0.3),
        partial(SGD, momentum=0.9, nesterov=True),
        partial(Adam, eps=1e30, betas=(0.5, 0.9)),
        partial(RMSprop, eps=1e30, momentum=0.5),
        partial(Adagrad, eps=1e30),
    ],
)
@pytest.mark.parametrize("factor", [0.97, 1.03])
def test_steps_on_a_quadratic_diverge_just_above_the_threshold(build, factor):
    model, x = nn.Linear(1, 1, bias=False).double(), torch.tensor([[1.0], [1.0]]).double()
    optimizer = build(model.parameters(), lr=1.0)
    rate = optimizer.param_groups[0]["lr"] = optimizer.defaults.get("eps", 1.0)

    def train(curvature, steps):
        for _ in range(steps):
            model.weight.grad = curvature * model.weight.detach()
            optimizer.step()

    train(0.1, 30)
    monitor = camber.Monitor(camber.Objective(model, nn.MSELoss(), (x, -x)), optimizer)
    assert monitor.step()["preconditioned_sharpness"] * rate == pytest.approx(2)
    model.weight.data.fill_(1)
    train(factor * monitor.history[0]["threshold"] * rate, 300)
    assert (model.weight.abs() > 1) == (factor > 1)


@pytest.mark.parametrize(
    "options",
    [{"momentum": 0.9}, {"momentum": 0.8, "nesterov": True}, {"lr": 0.4, "momentum": 0.1}],
)
@pytest.mark.parametrize("factor", [0.97, 1.03])
def test_the_threshold_holds_for_groups_with_their_own_momentum(options, factor):
    model, x = nn.Linear(1, 1).double(), torch.tensor([[1.0], [2.0]]).double()
    optimizer = SGD([{"params": model.bias}, {"params": model.weight, **options}], lr=0.5)
    monitor = camber.Monitor(camber.Objective(model, nn.MSELoss(), (x, 0 * x)), optimizer, tol=1e-8)
    sharpness = monitor.step()["preconditioned_sharpness"]
    scale = factor * monitor.history[0]["threshold"] / sharpness
    for _ in range(300):
        optimizer.zero_grad()
        (scale * model(x).square().mean()).backward()
        optimizer.step()
    assert (model.weight.abs() > 1) == (factor > 1)


def test_an_ascent_has_no_threshold():
    problem = Problem()
    monitor = camber.Monitor(problem.objective, SGD(problem.model.parameters(), maximize=True))
    monitor.step()
    assert math.isnan(monitor.history[0]["threshold"])


def test_a_loss_without_samples_has_a_sharpness_and_one_warning():
    model, x = nn.Linear(1, 1, bias=False), torch.tensor([[1.0], [2.0]])
    objective = camber.Objective(model, data=x, forward=lambda m, x: m(x).square().sum())
    monitor = camber.Monitor(objective, every=1)
    with pytest.warns(camber.CamberWarning, match="NaN for the noise scale"):
        monitor.step()
    assert monitor.step() == pytest.approx({"sharpness": 10, "noise_scale": math.nan}, nan_ok=True)


@pytest.mark.slow
def test_the_loader_with_persistent_workers_that_training_reads_is_left_alone():
    x, y = batch(0)
    loader = DataLoader(TensorDataset(x, y), 6, num_workers=1, persistent_workers=True)
    monitor, seen = camber.Monitor(camber.Objective(nn.Linear(4, 3), F.cross_entropy, loader)), []
    for inputs, _ in loader:
        seen.append(inputs)
        monitor.step()
    assert torch.equal(torch.cat(seen), x)


def test_the_figures_are_those_of_the_dense_matrices(tmp_path):
    problem = Problem()
    optimizer = Adam(problem.model.parameters(), 0.02, betas=(0.0, 0.9))
    monitor = camber.Monitor(problem.objective, optimizer, 3, trace=50, per_layer=True, tol=1e-8)
    assert math.isnan(monitor.step()["preconditioned_sharpness"])
    for step in range(1, 7):
        roots, figures = (problem.step(optimizer) / 0.02).sqrt(), monitor.step()
        if step % 3:
            assert figures == {}
            continue
        H, rows = problem.hessian(), jacrev(problem.losses)(vector(problem.model.parameters()))
        noise = rows.var(0).sum()
        expected = {
            "sharpness": torch.linalg.eigvalsh(H)[-1],
            "preconditioned_sharpness": torch.linalg.eigvalsh(roots[:, None] * H * roots)[-1],
            "noise_scale": noise / (rows.mean(0).square().sum() - noise / len(rows)),
            "trace": H.trace(),
            "sharpness/0": torch.linalg.eigvalsh(H[:25, :25])[-1],
            "sharpness/2": torch.linalg.eigvalsh(H[25:, 25:])[-1],
        }
        assert figures == pytest.approx({name: float(x) for name, x in expected.items()})
    assert [row["step"] for row in monitor.history] == [0, 3, 6]
    axes = monitor.plot(tmp_path / "plot.png").axes[1]
    assert list(axes.lines[1].get_ydata()) == [100, 100, 100]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_new_outlier_is_found_although_the_last_eigenvector_is_still_one():
    model, scales = nn.Linear(300, 1, bias=False), torch.linspace(0.1, 1, 300)
    scales[0] = 2

    def objective():
        return camber.Objective(
            model, nn.MSELoss(reduction="sum"), (scales.diag(), torch.ones(300, 1))
        )

    monitor = camber.Monitor(objective, every=1)
    assert monitor.step()["sharpness"] == pytest.approx(8, rel=1e-3)
    scales[100] = 2.1
    assert monitor.step()["sharpness"] == pytest.approx(2 * 2.1**2, rel=0.02)


def train(model, optimizer, scaler, steps, monitor=None):
    for step in steps:
        for part in range(2):
            x, y = batch(2 * step + part)
            with torch.autocast(x.device.type, torch.float16, scaler.is_enabled()):
                loss = F.cross_entropy(model(x), y)
                if monitor and part:  # Between the forward and the backward pass of accumulation.
                    monitor.step()
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


@pytest.mark.parametrize("mixed", [False, True])
def test_training_is_bit_for_bit_the_same(mixed, device):
    start, ends = classifier(), []
    for is_watched in (False, True):
        model = copy.deepcopy(start)
        optimizer = AdamW(model.parameters(), 0.01)
        monitor = camber.Monitor(camber.Objective(model, F.cross_entropy, batch(99)), optimizer, 2)
        torch.manual_seed(1)
        scaler = torch.amp.GradScaler(device.type, 256.0, enabled=mixed)
        train(model, optimizer, scaler, range(5), monitor if is_watched else None)
        next_seed = camber.Objective(model, F.cross_entropy, batch(0)).seed
        modes = [module.training for module in model.modules()]
        ends.append([model.state_dict(), optimizer.state_dict(), torch.rand(1), next_seed, modes])
    assert same(*ends)
    assert monitor.history[-1]["preconditioned_sharpness"] > 0


def test_it_resumes_with_the_figures_of_an_unbroken_run():
    problem, file = Problem(), io.BytesIO()
    optimizer = Adam(problem.model.parameters(), 0.02)
    first, second = (camber.Monitor(problem.objective, optimizer, 2) for _ in range(2))
    for step in range(7):
        if step == 3:
            torch.save(first.state_dict(), file)
            second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        problem.step(optimizer)
        for monitor in (first, second)[: 1 + (step >= 3)]:
            monitor.step()
    assert first.history == second.history


def test_a_diverged_model_gives_a_warning_and_a_wrong_setup_an_error():
    problem = Problem()
    monitor = camber.Monitor(problem.objective + problem.objective, every=1)
    assert monitor.step().keys() == {"sharpness"}
    problem.model[2].bias.data.fill_(math.nan)
    with pytest.warns(camber.CamberWarning, match="not finite"):
        assert math.isnan(monitor.step()["sharpness"])
    with pytest.raises(camber.CamberError, match="not finite"):
        camber.Monitor(problem.objective).step()
    with pytest.raises(camber.CamberError, match="NAdam"):
        camber.Monitor(problem.objective, torch.optim.NAdam(problem.model.parameters()))
    H = camber.Hessian(problem.objective)
    with pytest.raises(camber.CamberError, match="first step"):
        camber.preconditioned(H, Adagrad(problem.model.parameters()))
    with pytest.raises(camber.CamberError, match="none of"):
        camber.preconditioned(H, SGD(Problem().model.parameters()))
