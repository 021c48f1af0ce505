"""What holds for every optimizer."""

import copy
import io

import pytest
import torch
from torch import nn

import camber
from camber import optim
from tests.optim.problems import OPTIMIZERS, batch, classifier, objective, same, snapshot

every_optimizer = pytest.mark.parametrize("build", OPTIMIZERS.values(), ids=OPTIMIZERS)
at_defaults = pytest.mark.parametrize(
    "build", [optim.DiagNewton, optim.LineSearch, optim.NewtonCG, optim.KFAC]
)


def train(model, optimizer, seeds):
    for seed in seeds:
        optimizer.step(objective(model, seed))


@pytest.mark.slow
@at_defaults
def test_the_defaults_train(build):
    model = classifier()
    train(model, build(model.parameters()), range(60))
    x, y = batch(1000, samples=500)
    assert (model.eval()(x).argmax(1) == y).float().mean() > 0.85  # chance is a third


@at_defaults
def test_the_defaults_train_a_transformer(build):
    model = nn.Sequential(
        nn.Embedding(5, 8),
        nn.TransformerEncoderLayer(8, 2, 8, batch_first=True),
        nn.Linear(8, 5),
        nn.Flatten(0, 1),
    )
    tokens = torch.randint(5, (8, 4))

    def forward(model, x):
        return model(x), (x.flatten() + 1) % 5

    fixed = camber.Objective(model, nn.CrossEntropyLoss(), tokens, forward=forward)
    optimizer = build(model.parameters())
    losses = [optimizer.step(fixed) for _ in range(15)]
    assert losses[-1] < 0.6 * losses[0]


@every_optimizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_checkpoint_resumes_exactly(build, dtype):
    model, file = classifier().to(dtype), io.BytesIO()
    optimizer = build(model.parameters())
    train(model, optimizer, range(3))
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    cloned = copy.deepcopy((model, optimizer))
    train(model, optimizer, range(3, 6))

    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    fresh = classifier().to(dtype)
    resumed = type(optimizer)(fresh.parameters(), lr=123.0)
    fresh.load_state_dict(weights)
    resumed.load_state_dict(state)
    for other in [(fresh, resumed), cloned]:
        train(*other, range(3, 6))
        assert same(snapshot(*other), snapshot(model, optimizer))


@every_optimizer
def test_a_step_is_one_forward_pass_to_the_running_statistics(build):
    model = classifier()
    optimizer = build(model.parameters())
    for seed in range(3):
        twin = copy.deepcopy(model)
        twin(batch(seed)[0])
        randomness = torch.get_rng_state()
        with torch.inference_mode(seed == 1):
            loss = optimizer.step(objective(model, seed))
        torch.testing.assert_close(dict(model.named_buffers()), dict(twin.named_buffers()))
        assert torch.equal(torch.get_rng_state(), randomness)
        assert not loss.requires_grad
        assert all(p.grad is None for p in model.parameters())


@every_optimizer
def test_each_step_draws_new_masks(build):
    model = classifier()
    optimizer, fixed = build(model.parameters(), lr=0.0), objective(model, 0)
    assert len({float(optimizer.step(fixed)) for _ in range(3)}) == 3


@every_optimizer
@pytest.mark.parametrize("steps", [0, 4])
@pytest.mark.parametrize("cause", ["loss", "step"])
def test_what_is_not_finite_changes_nothing(build, steps, cause):
    model = classifier()
    optimizer = build([{"params": model[:2].parameters()}, {"params": model[4].parameters()}])
    train(model, optimizer, range(steps))
    x, y = batch(9)
    if cause == "loss":
        x[3, 0] = torch.nan
    else:
        optimizer.param_groups[1]["lr"] = 1e60
    before = snapshot(model, optimizer)
    with pytest.raises(camber.CamberError, match="not finite"):
        optimizer.step(camber.Objective(model, nn.CrossEntropyLoss(), (x, y)))
    assert same(snapshot(model, optimizer), before)


@every_optimizer
def test_a_zero_gradient_gives_no_step(build):
    model, x = nn.Linear(4, 2, bias=False), batch(0)[0]
    nn.init.zeros_(model.weight)
    loss = build(model.parameters()).step(camber.Objective(model, nn.MSELoss(), (x, 0 * x[:, :2])))
    assert loss == 0
    assert not model.weight.any()


@every_optimizer
def test_frozen_unused_and_added_parameters(build):
    model = classifier()
    model.unused = nn.Parameter(torch.ones(2))
    model[4].bias.requires_grad_(False)
    optimizer = build([model.unused, *model[4].parameters()])

    def moving(**options):
        before = copy.deepcopy(model.state_dict())
        optimizer.step(objective(model, 0, **options))
        return {name for name, p in model.named_parameters() if not torch.equal(p, before[name])}

    assert moving() == {"4.weight"}
    optimizer.add_param_group({"params": [model[0].weight], "lr": 0.02})
    optimizer.add_param_group({"params": model[1].parameters(), "lr": 0.0})
    assert moving() == {"4.weight", "0.weight"}
    model[4].bias.requires_grad_(True)
    assert moving() == {"4.weight", "4.bias", "0.weight"}
    assert moving(params="0") == {"0.weight"}


@every_optimizer
def test_a_scheduler_sets_the_rate(build):
    model = classifier()
    twin = copy.deepcopy(model)
    scheduled, by_hand = build(model.parameters()), build(twin.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(scheduled, 0.05, total_steps=10)
    for seed in range(4):
        by_hand.param_groups[0].update(
            {k: scheduled.param_groups[0][k] for k in ("lr", "momentum")}
        )
        for pair in [(model, scheduled), (twin, by_hand)]:
            torch.manual_seed(seed)
            train(*pair, [seed])
        scheduler.step()
    assert same(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: optim.KFAC(p, lr=-1), "lr"),
        (lambda p: optim.KFAC(p, damping=float("nan")), "damping"),
        (lambda p: optim.KFAC(p, inverse_interval=0), "inverse_interval"),
        (lambda p: optim.KFAC(p, bias="none"), "bias"),
        (lambda p: optim.KFAC([{"params": p, "momentum": 1}]), "momentum"),
        (lambda p: optim.KFAC([{"params": p, "decay": 0.5}]), "all groups"),
        (lambda p: optim.DiagNewton(p, curvature="fisher"), "curvature"),
        (lambda p: optim.DiagNewton(p, accumulate="avg"), "accumulate"),
        (lambda p: optim.LineSearch(p, accumulate="max"), "own way"),
        (lambda p: optim.LineSearch(p, rule="wolfe"), "rule"),
        (lambda p: optim.Armijo(shrink=1), "shrink"),
        (lambda p: optim.NewtonCG(p, split=2), "hbp"),
        (lambda p: optim.NewtonCG(p, curvature="hbp", residual="none"), "residual"),
        (lambda p: optim.KFAC(p).step(lambda: 0), "closure must return one"),
        (lambda p: optim.KFAC(p).step(objective(classifier(), 0)), "not in the objective"),
        (lambda p: optim.KFAC(p).load_state_dict(torch.optim.Adam(p).state_dict()), "not that of"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(camber.CamberError, match=message):
        call(list(classifier().parameters()))
