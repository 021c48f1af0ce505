"""What a forward pass writes takes effect within that pass, and nowhere else."""

import copy
import io
import signal
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import camber
from tests.reference import Net, Problem, assert_near, classification, flat, mlp

CROSS_ENTROPY = nn.CrossEntropyLoss()


def moving_teacher(self, x):
    with torch.no_grad():
        self.teacher.lerp_(self.body[0].weight[:3], 0.5)
    return self.body(x) + x @ self.teacher.detach().T


def initialised_from_data(self, x):
    if not self.is_initialised:
        self.teacher.data.copy_(x[:3].abs())
        self.is_initialised = True
    return self.body(x) * (x @ self.teacher.T)


def running_attribute(self, x):
    return self.body(x * self.total.add_(1))


def running_array(self, x):
    self.array += 1
    return self.body(x * float(self.array[0]))


class Schedule:
    def __init__(self):
        self.step, self.history = 0, {"scales": []}


def running_schedule(self, x):
    self.schedule.step += 1
    self.schedule.history["scales"].append(2.0)
    return self.body(x * self.schedule.step * sum(self.schedule.history["scales"]))


def through_data(self, x):
    self.total.data = self.total.data + 1
    return self.body(x * self.total)


def through_numpy(self, x):
    self.total.numpy()[...] += 1
    return self.body(x * self.total)


def transposing(self, x):
    with torch.no_grad():
        self.square.t_()
    return self.body(x @ self.square)


WRITERS = [
    moving_teacher, initialised_from_data, running_attribute, running_array, running_schedule,
    through_data, through_numpy, transposing,
]  # fmt: skip


@pytest.mark.parametrize("run", WRITERS)
def test_each_pass_starts_from_the_callers_model(run):
    model = Net(run, body=mlp(), teacher=torch.randn(3, 4), is_initialised=False).double()
    model.total, model.array, model.schedule = (
        torch.zeros((), device="cpu"),
        np.zeros(1),
        Schedule(),
    )
    model.register_buffer("square", torch.randn(4, 4).double())
    batch, before = classification(), copy.deepcopy(model)
    expected = Problem(copy.deepcopy(model), CROSS_ENTROPY, batch).gradient()
    objective = camber.Objective(model, CROSS_ENTROPY, batch, coupled="approximate")
    for _ in range(2):
        assert_near(flat(camber.collect(objective, camber.Gradient())), expected)
        camber.collect(objective, camber.Variance())
        camber.eigh(camber.GGN(objective))
    assert all(map(torch.equal, model.parameters(), before.parameters()))
    assert (model.total, model.array[0], model.is_initialised) == (0, 0, False)
    assert torch.equal(model.square, before.square)
    assert vars(model.schedule) == vars(Schedule())


def test_a_backward_pass_leaves_no_trace():
    def note(gradient):
        model.seen += torch.rand(()) + 1

    def run(self, x):
        output = self.body(x)
        output.register_hook(note)
        return output

    model = Net(run, body=mlp())
    model.register_buffer("seen", torch.zeros(()))
    objective = camber.Objective(model, CROSS_ENTROPY, classification())
    operator = camber.GGN(objective)
    for call in (partial(camber.collect, objective, camber.Gradient()), *[operator.to_dense] * 2):
        call()
        assert model.seen == 0


def test_a_lazy_buffer_is_refused_and_stays_usable():
    model, batch = nn.Sequential(mlp(), nn.LazyBatchNorm1d(affine=False)).double(), classification()
    with pytest.raises(camber.CamberError, match="not initialised"):
        camber.Objective(model, CROSS_ENTROPY, batch)
    assert model(batch[0]).shape == (7, 3)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("wrap", [partial(prune.identity, name="weight"), nn.utils.weight_norm])
def test_a_penalty_sees_the_present_value_of_a_derived_weight(wrap):
    def penalty(model):
        return model[0].weight.square().sum()

    problem = Problem(mlp(), CROSS_ENTROPY, classification())
    wrap(problem.model[0])
    for parameter in problem.parameters:
        parameter.data *= 2
    found = camber.collect(problem.objective(penalty=penalty), camber.Gradient())
    assert_near(flat(found), problem.slope(problem.value(*problem.run()) + penalty(problem.model)))


def test_a_penalty_on_a_stored_activation_is_refused():
    problem = Problem(mlp(), CROSS_ENTROPY, classification())
    problem.model[0].register_forward_hook(lambda layer, _, output: setattr(layer, "last", output))
    problem.run()
    with pytest.raises(camber.CamberError, match="has stored"):
        camber.collect(problem.objective(penalty=lambda m: m[0].last.sum()), camber.Gradient())


def test_a_batch_object_and_its_arrays_are_left_as_they_were():
    @dataclass
    class Graph:
        x: torch.Tensor
        offsets: np.ndarray
        y: torch.Tensor

    def forward(model, graph):
        graph.offsets += 1
        graph.x = model(graph.x + graph.x.new_tensor(graph.offsets))
        return graph.x, graph.y

    model, (x, y) = mlp(outputs=4), classification()
    graph = Graph(x, np.zeros((7, 4)), y)
    objective = camber.Objective(model, CROSS_ENTROPY, [graph], forward=forward)
    for _ in range(2):
        assert_near(camber.collect(objective, camber.Loss()), CROSS_ENTROPY(model(x + 1), y))
    assert graph.x is x
    assert not graph.offsets.any()


def test_an_operator_follows_a_plain_attribute():
    model = Net(lambda s, x: s.body(x) / s.temperature, body=mlp(), temperature=1.0)
    problem = Problem(model, CROSS_ENTROPY, classification())
    operator = camber.GGN(problem.objective())
    identity = torch.eye(operator.shape[0], dtype=torch.float64)
    operator @ identity
    model.temperature = 3.0
    assert_near(operator @ identity, problem.ggn)


@pytest.mark.parametrize("changed", ["object", "integer", "list", "tensor", "data"])
def test_an_operator_follows_what_forward_reads(changed):
    schedule, power, factors, shifts, calls = Schedule(), 1, [1.0], [torch.zeros(4)], []

    def forward(model, batch):
        calls.append(None)
        return model(batch[0] ** power * factors[0] + schedule.step + shifts[0]), batch[1]

    problem = Problem(mlp(), CROSS_ENTROPY, classification(), forward)
    operator = camber.GGN(problem.objective())
    identity = torch.eye(operator.shape[0], dtype=torch.float64)
    operator @ identity
    calls.clear()
    operator @ identity
    assert not calls
    schedule.step += changed == "object"
    power += changed == "integer"
    factors[0] += changed == "list"
    if changed == "tensor":
        shifts[0] += 1
    if changed == "data":
        problem.batch[0].mul_(2)
    assert_near(operator @ identity, problem.ggn)


def test_a_saved_result_holds_nothing_of_an_earlier_call():
    model = nn.Linear(256, 128, bias=False)

    def gradients(samples):
        data = torch.utils.data.TensorDataset(
            torch.randn(samples, 256), torch.zeros(samples).long()
        )
        objective = camber.Objective(model, CROSS_ENTROPY, torch.utils.data.DataLoader(data, 16))
        return camber.collect(objective, camber.SampleGradients())["weight"]

    gradients(64)
    result, file = gradients(40), io.BytesIO()
    torch.save(result, file)
    assert file.tell() < 1.01 * result.nbytes


@pytest.fixture
def _ctrl_c():
    """A process that a shell starts in the background ignores the signal."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("_ctrl_c")
@pytest.mark.parametrize("call", range(1, 5))
def test_ctrl_c_leaves_the_model_and_pytorch_as_they_were(call):
    calls = []

    def run(self, x):
        hidden = self.norm(x)
        calls.append(None)
        if len(calls) == call:
            signal.raise_signal(signal.SIGINT)
        return self.body(hidden)

    model = Net(run, norm=nn.BatchNorm1d(4), body=mlp()).double()
    objective = Problem(model, CROSS_ENTROPY, classification(8)).objective(2, 2, 2, 2)
    with pytest.raises(KeyboardInterrupt):
        camber.collect(objective, camber.Gradient())
    assert len(calls) == call
    assert not model.norm.running_mean.any()
    assert not torch.overrides.has_torch_function((torch.ones(1, device="cpu"),))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
