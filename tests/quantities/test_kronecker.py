import pytest
import torch
from hypothesis import assume, given, settings, strategies as st
from torch import nn
from torch.nn import functional as F

import camber
from tests import zoo
from tests.reference import Net, Problem, assert_near, classification, flat, mlp


def blocks(problem):
    sizes = [p.numel() for p in problem.parameters]
    return problem.ggn * torch.block_diag(*(torch.ones(size, size) for size in sizes))


def regression(model, *shape):
    x = torch.randn(shape, dtype=torch.float64)
    return Problem(model.double(), nn.MSELoss(), (x, torch.randn_like(model(x))))


def test_exact_for_one_sample():
    problem = Problem(mlp(), nn.CrossEntropyLoss(), classification(1))
    assert_near(camber.collect(problem.objective(), camber.KFLR()).to_dense(), blocks(problem))
    joint = torch.block_diag(problem.ggn[:25, :25], problem.ggn[25:, 25:])
    assert_near(camber.collect(problem.objective(), camber.KFLR(bias="joint")).to_dense(), joint)
    gradient = problem.gradient()
    empirical = camber.collect(problem.objective(), camber.KFAC(empirical=True))
    assert_near(empirical.blocks["0.weight"].to_dense(), gradient[:20].outer(gradient[:20]))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: mlp(nn.Identity), (6, 3, 4)),
        (lambda: nn.Conv2d(4, 6, (2, 3), stride=2, padding=1, groups=2), (6, 4, 5, 4)),
        (lambda: nn.Conv2d(2, 3, 3, padding=1), (6, 2, 5, 4)),
        (lambda: nn.Conv2d(2, 3, (3, 2), dilation=(2, 1)), (6, 2, 9, 4)),
        (lambda: nn.Conv1d(2, 3, 4, padding=3), (6, 2, 7)),
        (lambda: nn.Conv3d(2, 2, 2), (6, 2, 4, 3, 3)),
        (lambda: nn.ConvTranspose2d(4, 6, (2, 3), stride=2, padding=1, groups=2), (6, 4, 3, 2)),
        (
            lambda: Net(
                lambda s, x: x @ s.weight + s.bias, weight=torch.randn(4, 3), bias=torch.randn(3)
            ),
            (6, 2, 4),
        ),
    ],
)
def test_expand_is_exact_for_linear_networks(layer, shape):
    problem = regression(layer(), *shape)
    assert_near(camber.collect(problem.objective(4, 2), camber.KFLR()).to_dense(), blocks(problem))
    if len(problem.parameters) == 2:
        assert_near(
            camber.collect(problem.objective(4, 2), camber.KFLR(bias="joint")).to_dense(),
            problem.ggn,
        )


def test_reduce_is_exact_for_pooled_linear_networks():
    problem = regression(
        nn.Sequential(nn.Conv1d(2, 3, 2), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(3, 2)),
        6,
        2,
        5,
    )
    assert_near(
        camber.collect(problem.objective(4, 2), camber.KFLR(sharing="reduce")).to_dense(),
        blocks(problem),
    )


def test_a_table_has_a_diagonal_input_factor():
    model = nn.Sequential(nn.Embedding(5, 3, padding_idx=0), nn.Linear(3, 2)).double()
    problem = Problem(
        model, nn.MSELoss(), (torch.randint(5, (6, 4)), torch.randn(6, 4, 2).double())
    )
    kflr = camber.collect(problem.objective(4, 2), camber.KFLR())
    assert kflr.blocks["0.weight"].factors[1].shape == (5,)
    assert_near(kflr.to_dense(), blocks(problem))


@pytest.mark.parametrize("sharing", ["expand", "reduce"])
@pytest.mark.parametrize("convolutional", [False, True])
def test_equals_curvlinops(curvlinops, convolutional, sharing):
    cnn = nn.Sequential(
        nn.Conv2d(2, 3, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(3, 2, 2, 2),
        nn.Flatten(),
        nn.Linear(8, 3),
    )
    model, (x, y) = cnn.double() if convolutional else mlp(), classification()
    problem = Problem(
        model, nn.CrossEntropyLoss(), (torch.randn(7, 2, 4, 4).double() if convolutional else x, y)
    )
    peer = curvlinops.KFACLinearOperator(
        model,
        problem.loss,
        problem.parameters,
        [problem.batch],
        fisher_type="type-2",
        kfac_approx=sharing,
    )
    ours = camber.collect(problem.objective(4, 3), camber.KFLR(sharing=sharing)).to_dense()
    assert_near(ours, peer @ torch.eye(len(ours), dtype=torch.float64))


@settings(max_examples=100)
@given(*[st.integers(1, most) for most in (4, 3, 6, 2)], st.integers(0, 5))
def test_a_convolutions_input_factor_is_the_mean_over_its_patches(
    kernel, dilation, height, groups, padding
):
    assume(height + 2 * padding > dilation * (kernel - 1))
    window = {"kernel_size": (kernel, 2), "dilation": (dilation, 1), "padding": (padding, 1)}
    model = nn.Conv2d(4, 2, groups=groups, **window).double()
    x = torch.randn(3, 4, height, 3).double()
    objective = camber.Objective(model, nn.MSELoss(), (x, torch.zeros_like(model(x))))
    patches = F.unfold(x, **window).unflatten(1, (groups, -1))
    expected = torch.einsum("ngit,ngjt->gij", patches, patches) / (3 * patches.shape[3])
    found = camber.collect(objective, camber.KFAC()).blocks["weight"].factors[1]
    assert_near(found, expected.squeeze(0))


@pytest.mark.parametrize("width", [255, 256, 1023, 1100, 2100])
@pytest.mark.parametrize("rows", [4, 300, 520])
def test_factors_are_whole_at_any_number_of_bands(width, rows):
    model, (x, y) = nn.Linear(width, 3).double(), classification(rows, width)
    found = camber.collect(camber.Objective(model, nn.CrossEntropyLoss(), (x, y)), camber.KFAC())
    assert_near(found.blocks["weight"].factors[1], x.T @ x / rows)


@given(
    sizes=st.lists(st.sampled_from([1, 7, 60, 129, 151]), min_size=1, max_size=5),
    memory=st.sampled_from([None, 3e6]),
)
@settings(max_examples=25)
def test_rows_that_wait_for_a_product_are_all_counted(sizes, memory):
    workspace = torch.empty(max(sizes), 300, dtype=torch.float64)  # each batch overwrites it

    def run(self, x):
        return self.layer(workspace[: len(x)].copy_(x))

    x, y = (torch.randn(sum(sizes), 300, dtype=torch.float64) for _ in range(2))
    model = Net(run, layer=nn.Linear(300, 300).double())
    objective = Problem(model, nn.MSELoss(reduction="sum"), (x, y)).objective(*sizes, memory=memory)
    block = camber.collect(objective, camber.KFAC(empirical=True)).blocks["layer.weight"]
    slopes = 2 * (model.layer(x) - y)
    assert_near(block.factors[0], slopes.T @ slopes)
    assert_near(block.factors[1], x.T @ x / len(x))


WIDE_LAYERS = {
    "linear": lambda: nn.Sequential(nn.Flatten(), nn.Linear(16, 12)),
    "convolution": lambda: nn.Conv2d(4, 12, 2),
    "transposed": lambda: nn.ConvTranspose2d(4, 12, 3, padding=2),
}


@pytest.mark.parametrize("layer", WIDE_LAYERS)
@pytest.mark.parametrize("kind", [camber.KFAC, camber.EKFAC])
@pytest.mark.parametrize("bias", ["separate", "joint"])
def test_few_rows_give_what_their_matrix_gives(layer, kind, bias):
    size = 3 if layer == "transposed" else 2
    model = nn.Sequential(WIDE_LAYERS[layer](), nn.Flatten()).double()
    batch = torch.randn(5, 4, size, size, dtype=torch.float64), torch.randint(12, (5,))
    objective = Problem(model, nn.CrossEntropyLoss(), batch).objective(3, 2)
    found = camber.collect(objective, kind(bias=bias, empirical=True))
    assert [bool(side.thin) for side in found.parts[0].sides] == [True, bias == "separate"]
    # Many copies of the data have the same factors, and too many rows to stay in that form.
    copies = camber.Objective(model, nn.CrossEntropyLoss(), [batch] * 20)
    expected = camber.collect(copies, kind(bias=bias, empirical=True))
    assert not any(side.thin for side in expected.parts[0].sides)
    assert_near(found.to_dense(), expected.to_dense())
    assert_near(found.inverse(0.1).to_dense(), expected.inverse(0.1).to_dense())


def test_sampled_factors_converge():
    problem = Problem(mlp(), nn.CrossEntropyLoss(), classification())
    sampled, exact = camber.collect(problem.objective(), camber.KFAC(samples=1000), camber.KFLR())
    assert_near(sampled.to_dense(), exact.to_dense(), 0.05)


def test_wide_factors_are_whole_and_wider_ones_diagonal():
    model, x = nn.Linear(500, 3).double(), torch.randn(4, 500).double()
    objective = camber.Objective(model, nn.CrossEntropyLoss(), (x, torch.arange(4) % 3))
    assert_near(camber.collect(objective, camber.KFLR()).blocks["weight"].factors[1], x.T @ x / 4)
    narrow = camber.collect(objective, camber.KFLR(max_factor=100))
    assert_near(narrow.blocks["weight"].factors[1], x.square().mean(0))
    assert "diag(500)" in repr(narrow)


def test_a_tied_table_keeps_both_partial_traces():
    problem = zoo.make("tied_table_and_positions")
    tied = camber.collect(problem.objective(3, 2), camber.KFLR()).blocks["table.weight"].to_dense()
    parts = dict(problem.model.named_children())

    def untied(self, x):
        return (
            self.mix((self.table(x) + self.positions(torch.arange(5))).cumsum(1)).tanh()
            @ self.head.T
        )

    problem.model = Net(untied, head=parts["table"].weight.detach().clone(), **parts)
    apart = camber.collect(problem.objective(), camber.KFLR()).blocks
    total = apart["table.weight"].to_dense() + apart["head"].to_dense()
    for pattern in ("aibi->ab", "aiaj->ij"):
        assert_near(*(torch.einsum(pattern, matrix.view(6, 3, 6, 3)) for matrix in (tied, total)))


def test_a_weight_that_batches_use_in_different_ways_gets_its_exact_block():
    def run(self, x):
        return (
            F.linear(x, self.weight) if len(x) > 3 else torch.hypot(x[:, None], self.weight).sum(2)
        )

    model, (x, y) = Net(run, weight=torch.randn(3, 4)).double(), classification()
    objective = camber.Objective(model, nn.CrossEntropyLoss(), [(x[:4], y[:4]), (x[4:], y[4:])])
    kflr = camber.collect(objective, camber.KFLR())
    assert_near(kflr.to_dense(), camber.GGN(objective).to_dense())


def test_preconditions_solve():
    problem = Problem(mlp(), nn.CrossEntropyLoss(), classification(50))
    gradient, kflr = camber.collect(problem.objective(), camber.Gradient(), camber.KFLR())
    found = camber.solve(
        camber.GGN(problem.objective()), gradient, damping=1e-3, tol=1e-9, preconditioner=kflr
    )
    assert_near(
        flat(found.x), torch.linalg.solve(problem.ggn + 1e-3 * torch.eye(43), flat(gradient)), 1e-6
    )


def test_a_loss_that_is_not_convex_is_refused():
    with pytest.raises(camber.CamberError, match="not convex"):
        camber.collect(zoo.make("loss_that_is_not_convex").objective(), camber.KFLR())


@pytest.mark.parametrize("quantity", [camber.KFLR(), camber.EKFAC(None)])
def test_a_parameter_without_entries(quantity):
    plain, loss, batch = mlp(), nn.CrossEntropyLoss(), classification()
    model = Net(lambda s, x: s.body(x) + s.empty.sum(), body=plain, empty=torch.zeros(0).double())
    found, expected = (
        camber.collect(camber.Objective(m, loss, batch), quantity) for m in (model, plain)
    )
    assert_near(found.to_dense(), expected.to_dense())
