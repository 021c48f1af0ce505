"""What a step keeps of a forward pass's writes, and what it draws afresh."""

import copy

import pytest
import torch
from torch import nn

import camber
from camber import optim
from tests.optim.problems import OPTIMIZERS, batch, classifier, objective


class ActNorm(nn.Module):
    """Centres its first batch. A buffer or a plain attribute says whether that has happened."""

    def __init__(self, flag, write):
        super().__init__()
        self.shift, self.write = nn.Parameter(torch.zeros(4)), write
        if flag == "buffer":
            self.register_buffer("is_set", torch.tensor(False))
        else:
            self.is_set = False

    def forward(self, x):
        if not self.is_set:
            with torch.no_grad():
                self.write(self.shift, -x.mean(0))
            self.is_set = torch.tensor(True) if torch.is_tensor(self.is_set) else True
        return x + self.shift


class Annealed(nn.Module):
    """Keeps a count, a log and two running means outside of its buffers."""

    def __init__(self):
        super().__init__()
        self.calls, self.log, self.mean, self.peak = 0, [], torch.zeros(4), torch.zeros(4)

    def forward(self, x):
        self.calls += 1
        self.log.append(len(x))
        self.mean = 0.5 * self.mean + x.detach().mean(0)
        self.peak.add_(x.detach().amax(0))
        return (x - self.mean) / (self.calls + len(self.log) + self.peak.abs())


def constrained():
    def shrink(module, args):
        module.weight.data[0].mul_(0.5)

    layer = nn.Linear(4, 4)
    layer.register_forward_pre_hook(shrink)
    return layer


WRITERS = {
    "buffer_flag": lambda: ActNorm("buffer", lambda p, value: p.copy_(value)),
    "attribute_flag": lambda: ActNorm("attribute", lambda p, value: p.data.copy_(value)),
    "replaced_data": lambda: ActNorm("buffer", lambda p, value: setattr(p, "data", value)),
    "attributes": Annealed,
    "constraint": constrained,
}


@pytest.mark.parametrize("name", WRITERS)
def test_steps_follow_a_plain_training_loop(name):
    model = nn.Sequential(nn.Linear(4, 4), WRITERS[name](), nn.Tanh(), nn.Linear(4, 3)).double()
    twin, options = copy.deepcopy(model), {"weight_decay": 0.1}
    ours = optim.LineSearch(
        model.parameters(), preconditioner="adagrad", rule=optim.Fixed(0.1), damping=1e-3, **options
    )
    theirs = torch.optim.Adagrad(twin.parameters(), 0.1, eps=1e-3, **options)
    for seed in range(3):
        x, y = batch(seed)
        theirs.zero_grad()
        (loss := nn.functional.cross_entropy(twin(x.double()), y)).backward()
        theirs.step()
        torch.testing.assert_close(ours.step(objective(model, seed)), loss.detach())
        torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("build", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_a_data_dependent_initialisation_is_kept_or_not_as_a_whole(build):
    model, x = nn.Sequential(WRITERS["buffer_flag"](), nn.Linear(4, 3)), batch(0)[0]
    with pytest.raises(camber.CamberError, match="not finite"):
        build(model.parameters(), lr=1e60).step(objective(model, 0))
    assert not model[0].is_set
    assert not model[0].shift.any()
    build(model.parameters(), lr=0.0).step(objective(model, 0))
    assert model[0].is_set
    torch.testing.assert_close(model[0].shift.data, -x.mean(0))


@pytest.mark.parametrize("seed", [None, 7])
def test_monte_carlo_samples_are_new_in_each_step(seed):
    model, (x, y) = nn.Linear(4, 3, bias=False).double(), batch(0, samples=8)
    optimizer = optim.DiagNewton(model.parameters(), 0.0, accumulate="sum")
    for _ in range(100):
        optimizer.step(camber.Objective(model, nn.CrossEntropyLoss(), (x.double(), y), seed=seed))
    p = model(x.double()).softmax(1).detach()
    exact = (p * (1 - p)).T @ x.double().square() / 8
    mean = optimizer.state[model.weight]["diagonal"] / 100
    assert (mean - exact).norm() < 0.1 * exact.norm()  # One draw is off by about 40%.


def test_manual_seed_fixes_a_whole_run():
    def losses(seed):
        torch.manual_seed(seed)
        optimizer = optim.KFAC((own := copy.deepcopy(model)).parameters())
        return [float(optimizer.step(objective(own, 0))) for _ in range(2)]

    model = classifier()
    assert losses(1) == losses(1) != losses(2)
