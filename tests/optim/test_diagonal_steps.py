"""DiagNewton and LineSearch against their formulas, and against torch.optim."""

import copy
from functools import reduce

import pytest
import torch
from hypothesis import given, strategies as st
from torch import nn

import camber
from camber.optim import Armijo, DiagNewton, Fixed, LineSearch, Polyak
from tests.optim.problems import Quadratic, classifier, objective

ACCUMULATED = {
    "none": lambda ds: ds[-1],
    "max": lambda ds: torch.stack(ds).amax(0),
    "sum": sum,
    "ams": lambda ds: reduce(lambda v, d: torch.maximum(v, 0.7 * v + 0.3 * d), ds),
    "ams_no_max": lambda ds: reduce(lambda v, d: 0.7 * v + 0.3 * d, ds),
    "mean": lambda ds: torch.stack(ds[-3:]).mean(0),
}


def search(problem, rule, **options):
    options = {"preconditioner": "ggn", "damping": 0.5, "momentum": 0} | options
    return LineSearch(problem.model.parameters(), rule=rule, **options)


@pytest.mark.parametrize("accumulate", ACCUMULATED)
@pytest.mark.parametrize("curvature", ["ggn", "hessian"])
@pytest.mark.parametrize("searching", [False, True])
def test_accumulated_diagonal(accumulate, curvature, searching):
    problem, seen = Quadratic(), []
    options = {"accumulate": accumulate, "beta": 0.7, "window": 3, "weight_decay": 0.1}
    if searching:
        optimizer = search(problem, Fixed(0.3), preconditioner=curvature, **options)
    else:
        optimizer = DiagNewton(
            problem.model.parameters(), 0.3, 0.5, curvature=curvature, momentum=0, **options
        )

    def formula(w, g):
        seen.append(problem.diagonal)
        return w - 0.3 * (g + 0.1 * w) / (ACCUMULATED[accumulate](seen) + 0.1 + 0.5)

    problem.follow(optimizer, formula, steps=6)


def test_monte_carlo_diagonals_are_new_in_each_step_and_average_to_the_exact_one():
    problem = Quadratic()
    optimizer = DiagNewton(
        problem.model.parameters(), 0, 0, curvature="ggn_mc", accumulate="sum", momentum=0
    )
    for _ in range(199):
        optimizer.step(problem.objective)
    before, optimizer.param_groups[0]["lr"] = problem.weight.clone(), 200
    optimizer.step(problem.objective)
    exact = problem.gradient(before) / problem.diagonal
    torch.testing.assert_close(before - problem.weight, exact, rtol=0.2, atol=0)


def test_momentum_acts_on_the_preconditioned_gradient():
    problem, directions = Quadratic(), []

    def formula(w, g):
        directions.append(g / (problem.diagonal + 1))
        return w - 0.2 * reduce(lambda b, d: 0.6 * b + d, directions)

    options = {"curvature": "ggn", "accumulate": "none", "momentum": 0.6}
    problem.follow(DiagNewton(problem.model.parameters(), 0.2, 1, **options), formula)


AVERAGE = {"momentum": 0.9, "momentum_type": "average"}
ADAM = {"betas": (0.9, 0.99)}
PEERS = [
    ({"preconditioner": "adagrad", "momentum": 0}, torch.optim.Adagrad, {}),
    ({"preconditioner": "rmsprop", "momentum": 0}, torch.optim.RMSprop, {}),
    (
        {"preconditioner": "rmsprop", "momentum": 0.9, "momentum_type": "heavy_ball"},
        torch.optim.RMSprop,
        {"momentum": 0.9},
    ),
    ({"preconditioner": "adam", **AVERAGE}, torch.optim.Adam, ADAM),
    ({"preconditioner": "amsgrad", **AVERAGE}, torch.optim.Adam, {**ADAM, "amsgrad": True}),
]


@pytest.mark.parametrize(("options", "peer", "peer_options"), PEERS)
@pytest.mark.parametrize("max_norm", [None, 0.25])
def test_a_fixed_step_is_pytorchs_optimizer(options, peer, peer_options, max_norm):
    problem = Quadratic()
    twin = copy.deepcopy(problem.model).weight
    reference = peer([twin], lr=0.05, eps=1e-8, **peer_options)

    def formula(w, g):
        g = g + 0.1 * w
        twin.grad = g if max_norm is None else g * min(1, max_norm / g.norm())
        reference.step()
        return twin.detach().clone()

    options = {"rule": Fixed(0.1), "max_grad_norm": max_norm, "weight_decay": 0.1, **options}
    problem.follow(LineSearch(problem.model.parameters(), 0.5, **options), formula, steps=8)


def test_nesterov_momentum_extrapolates_the_plain_steps():
    problem = Quadratic()
    points = [problem.weight.clone()]

    def formula(w, g):
        points.append(w - 0.2 * g / (problem.diagonal + 0.5))
        return points[-1] + 0.6 * (points[-1] - points[-2])

    problem.follow(search(problem, Fixed(0.2), momentum=0.6, momentum_type="nesterov"), formula)


@pytest.mark.parametrize("norm", ["preconditioned", "lipschitz"])
@pytest.mark.parametrize(
    ("reset", "epoch"), [("keep", 2), ("grow", 2), ("initial", 2), ("epoch", 3), ("epoch", 1)]
)
def test_armijo(norm, reset, epoch):
    problem, sizes, trials = Quadratic(), [], []
    rule = Armijo(
        c=0.3, initial=3, shrink=0.7, reset=reset, steps_per_epoch=epoch, max_step=4, norm=norm
    )
    optimizer = search(problem, rule, lr=0.5, weight_decay=0.2)

    def value(w):
        return problem.loss(w) + 0.1 * float(w.square().sum())

    def formula(w, g):
        g = g + 0.2 * w
        direction = g / (problem.diagonal + 0.7)
        ray = g if norm == "lipschitz" else direction
        last = sizes[-1] if sizes else 3
        at_epoch = last if len(sizes) % epoch else 3
        size = {"keep": last, "grow": min(last * 2**0.5, 4), "initial": 3, "epoch": at_epoch}[reset]
        trials.append(size)
        while value(w - size * ray) > value(w) - 0.3 * size * (g * ray).sum():
            size *= 0.7
            trials.append(size)
        sizes.append(size)
        assert optimizer.step_size == pytest.approx(size)
        assert optimizer.grad_norm == pytest.approx(float(g.norm()))
        assert (optimizer.forwards, optimizer.backwards) == (len(sizes) + len(trials), len(sizes))
        return w - 0.5 * size * direction

    problem.follow(optimizer, formula, steps=7)
    assert len(trials) > len(sizes)


@pytest.mark.parametrize("norm", ["preconditioned", "lipschitz"])
@pytest.mark.parametrize(("smooth", "max_step"), [(False, None), (False, 0.3), (True, None)])
def test_polyak(norm, smooth, max_step):
    problem, sizes = Quadratic(), []
    rule = Polyak(
        c=0.8, smooth=smooth, max_step=max_step, steps_per_epoch=4, lower_bound=-0.1, norm=norm
    )
    optimizer = search(problem, rule)

    def formula(w, g):
        direction = g / (problem.diagonal + 0.5)
        slope = (g * (g if norm == "lipschitz" else direction)).sum()
        cap = sizes[-1] * 2**0.25 if smooth and sizes else max_step or torch.inf
        sizes.append(min((problem.loss(w) + 0.1) / (0.8 * slope), cap))
        return w - sizes[-1] * direction

    problem.follow(optimizer, formula)
    assert optimizer.forwards == optimizer.backwards == 5


@pytest.mark.parametrize(
    ("rule", "message"),
    [(Armijo(initial=10, max_trials=2), "No step size"), (Polyak(lower_bound=1e3), "lower_bound")],
)
def test_a_rule_that_finds_no_step_warns_and_stays(rule, message):
    problem = Quadratic()
    before, optimizer = problem.weight.clone(), search(problem, rule)
    with pytest.warns(camber.CamberWarning, match=message):
        optimizer.step(problem.objective)
    assert torch.equal(problem.weight, before)
    assert optimizer.step_size is None


def own_loss(function, start):
    model = nn.ParameterList([torch.tensor(start, dtype=torch.float64)])

    def forward(model, x):
        return function(model[0]).sum() * x

    ones = torch.ones(2, dtype=torch.float64)
    return model[0], camber.Objective(model, None, ones, forward=forward)


@given(st.lists(st.floats(-3, 3), min_size=1, max_size=4), st.booleans())
def test_negative_hessian_entries_never_give_an_uphill_step(start, searching):
    w, problem = own_loss(torch.cos, start)
    before = w.detach().clone()
    if searching:
        LineSearch([w], preconditioner="hessian", momentum=0).step(problem)
        assert w.cos().sum() <= before.cos().sum() + 1e-12
    else:
        DiagNewton([w], 0.1, 0.2, curvature="hessian").step(problem)
        expected = before + 0.1 * before.sin() / (before.cos().abs() + 0.2)
        torch.testing.assert_close(w.detach(), expected)
    assert ((w - before) * before.sin() >= 0).all()


def test_a_trial_outside_the_domain_is_only_a_failed_trial():
    w, problem = own_loss(lambda w: w - w.log(), [3.0])
    optimizer = LineSearch(
        [w], momentum=0, rule=Armijo(initial=10, reset="keep", shrink=0.5, c=0.1)
    )
    optimizer.step(problem)
    assert optimizer.step_size == 2.5  # 10 and 5 give NaN
    assert w.item() == pytest.approx(0.5)


def test_the_step_size_survives_convergence():
    problem = Quadratic()
    problem.model.float()
    fixed = camber.Objective(problem.model, nn.MSELoss(), (problem.x.float(), problem.y.float()))
    optimizer = search(problem, Armijo(reset="keep"), damping=0)
    for _ in range(80):
        optimizer.step(fixed)
    assert optimizer.grad_norm < 1e-4
    assert optimizer.step_size > 0.1


@pytest.mark.parametrize("preconditioner", ["amsgrad", "ggn_mc", "hessian"])
def test_trials_see_the_steps_masks_and_build_no_graph(preconditioner):
    model, calls = classifier(), []
    # A model that reads `requires_grad` gets a graph, so the hook leaves that for later.
    model[3].register_forward_hook(lambda _, x, out: calls.append((out == 0, out)))
    rule = Armijo(initial=10, reset="initial")
    optimizer = LineSearch(model.parameters(), preconditioner=preconditioner, rule=rule)
    masks = []
    for _ in range(2):
        before = optimizer.forwards
        optimizer.step(objective(model, 0))
        trials = optimizer.forwards - before - 1
        assert trials > 1
        masks.append(next(mask for mask, out in reversed(calls) if out.requires_grad))
        for mask, out in calls[-trials:]:
            assert torch.equal(mask, masks[-1])
            assert not out.requires_grad
    assert not torch.equal(*masks)
