"""Each objective has its own random numbers, and other threads keep theirs."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import camber
from tests.reference import Net, Problem, assert_near, classification, flat, mlp

CROSS_ENTROPY = nn.CrossEntropyLoss()
pytestmark = pytest.mark.filterwarnings("ignore:The model draws random numbers")


def test_each_new_objective_draws_its_own_dropout_masks():
    model, batch = nn.Sequential(nn.Dropout(), mlp()), classification()

    def losses(**options):
        objective = camber.Objective(model, CROSS_ENTROPY, batch, **options)
        return {float(camber.collect(objective, camber.Loss())) for _ in range(2)}

    assert len(losses()) == 1
    assert len(losses() | losses() | losses()) == 3
    assert losses(seed=5) == losses(seed=5)


def test_the_default_seed_follows_manual_seed():
    model, batch = mlp(), classification()

    def draw():
        torch.manual_seed(3)
        objective = camber.Objective(model, CROSS_ENTROPY, batch)
        return flat(camber.collect(objective, camber.DiagGGN(1)))

    assert torch.equal(draw(), draw())


def test_monte_carlo_estimates_of_a_training_loop_average_to_the_exact_value():
    problem = Problem(mlp(), CROSS_ENTROPY, classification())
    draws = [camber.collect(problem.objective(seed=None), camber.DiagGGN(1)) for _ in range(150)]
    assert_near(sum(map(flat, draws)) / 150, problem.ggn.diagonal(), 0.08)


def test_rare_labels_are_drawn_under_a_coarse_default_dtype():
    model, p = nn.Linear(1, 3), torch.tensor([0.998, 0.001, 0.001])
    model.bias.data = p.log()
    batch = torch.zeros(2000, 1), torch.zeros(2000, dtype=torch.long)
    torch.set_default_dtype(torch.bfloat16)
    try:
        found = camber.collect(camber.Objective(model, CROSS_ENTROPY, batch), camber.DiagGGN(100))
    finally:
        torch.set_default_dtype(torch.float32)
    assert_near(found["bias"], p * (1 - p), 0.2)


@pytest.mark.parametrize("owner", ["model", "forward"])
def test_an_own_generator_follows_the_seed_and_is_left_as_it_was(owner):
    model, numbers = mlp(), np.random.default_rng(0)
    model.generator = torch.Generator().manual_seed(0)
    states = model.generator.get_state(), numbers.bit_generator.state

    def forward(model, batch):
        if owner == "model":
            noise = torch.randn(batch[0].shape, generator=model.generator, device="cpu")
        else:
            noise = torch.from_numpy(numbers.normal(size=batch[0].shape))
        return model(batch[0] + noise.to(batch[0])), batch[1]

    equal = torch.ones(2, 4).double(), torch.zeros(2).long()
    first, second = (
        camber.Objective(model, CROSS_ENTROPY, [equal] * 3, forward=forward) for _ in range(2)
    )
    losses = [camber.collect(o, camber.SampleLosses()) for o in (first, first, second)]
    assert torch.equal(losses[0], losses[1])
    assert len(torch.cat(losses).unique()) == 12
    assert torch.equal(model.generator.get_state(), states[0])
    assert numbers.bit_generator.state == states[1]


def test_another_thread_never_gets_a_number_twice():
    drawn = []

    def run(self, x):
        other.submit(lambda: drawn.append(random.random())).result()
        return self.body(x)

    problem = Problem(Net(run, body=mlp()), CROSS_ENTROPY, classification())
    with ThreadPoolExecutor(1) as other:
        for _ in range(3):
            camber.collect(problem.objective(3, 2, 2), camber.Gradient())
    assert len(set(drawn)) == len(drawn)


def test_two_threads_with_a_model_each():
    def run(self, x):
        threading.Event().wait(0.003)  # The other thread goes on, as during any long kernel.
        return self.body(nn.functional.dropout(x))

    models, batch = [Net(run, body=mlp()) for _ in range(2)], classification()

    def product(index):
        operator = camber.Hessian(camber.Objective(models[index], CROSS_ENTROPY, batch, seed=index))
        return operator @ batch[0].new_ones(operator.shape[0])

    expected, state = [product(0), product(1)], torch.get_rng_state()
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda index: [product(index) for _ in range(4)], (0, 1)))
    for own, products in zip(expected, found, strict=True):
        assert_near(torch.stack(products), own.expand(4, -1))
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.backends.cuda.flash_sdp_enabled()
