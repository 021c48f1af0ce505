"""`curvature` and KFRA on whole objectives."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import camber
from camber import CamberError, Objective
from camber.hbp import curvature
from camber.hbp.kfra import kfra
from tests.hbp import references as ref
from tests.hbp.references import close

AVERAGED = {"average_input": "outer", "average_params": "outer"}


def classifier(model, x, **options):
    return Objective(model, nn.CrossEntropyLoss(), (x, ref.cross_entropy()[0]), **options)


@pytest.mark.parametrize("memory", [None, pytest.param(4000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("residual", ["exact", "zero", "clip"])
@pytest.mark.slow
def test_exact_blocks_do_not_depend_on_the_batches(residual, memory):
    (model, x), (y, loss) = ref.mlp(), ref.cross_entropy()
    objective = Objective(model, F.cross_entropy, [(x[:3], y[:3]), (x[3:], y[3:])], memory=memory)
    Q, blocks = curvature(objective, residual=residual), ref.recursion(model, x, loss, residual)[1]
    close(Q, torch.block_diag(*(blocks[name] for name, _ in model.named_parameters())))
    close(Q.blocks["2.bias"], blocks["2.bias"])


@pytest.mark.parametrize("build", [ref.mlp, ref.cnn])
@pytest.mark.parametrize("average", [None, "outer", "mean"])
@pytest.mark.slow
def test_sub_blocks_follow_the_recursion(build, average):
    (model, x), (_, loss) = build(), ref.cross_entropy()
    options = {"average_input": average, "average_params": average}
    Q = curvature(classifier(model, x), residual="abs", split=2, **options)
    blocks = ref.recursion(model, x, loss, "abs", average, average)[1]
    dense = torch.block_diag(*(blocks[name] for name, _ in model.named_parameters()))
    assert len(Q.runs) == 2 * len(blocks)
    close(Q, dense * torch.block_diag(*(torch.ones(run, run) for run in Q.runs)))


class Logarithm(nn.Module):
    def forward(self, x):
        return x - x.logsumexp(1, keepdim=True)


@pytest.mark.parametrize("residual", ["exact", "zero", "abs"])
@pytest.mark.slow
def test_a_last_link_belongs_to_the_loss(residual):
    (model, x), (y, _) = ref.mlp(), ref.cross_entropy()
    hot = F.one_hot(y).double()
    cases = [
        (nn.LogSoftmax(1), nn.NLLLoss(), nn.CrossEntropyLoss(), y, AVERAGED),
        (nn.Sigmoid(), nn.BCELoss(), nn.BCEWithLogitsLoss(), hot, AVERAGED),
        *([(Logarithm(), nn.NLLLoss(), nn.CrossEntropyLoss(), y, {})] * (residual != "abs")),
    ]
    for link, loss, fused, target, options in cases:
        linked = Objective(nn.Sequential(*model, link), loss, (x, target))
        expected = curvature(Objective(model, fused, (x, target)), residual=residual, **options)
        close(curvature(linked, residual=residual, **options), expected.to_dense())


class Permuted(nn.Module):
    def forward(self, x):
        return x[:, torch.arange(x.shape[1]).roll(1)]


def likelihood_by_hand(output, target):
    return F.nll_loss(output, target.argmax(1), reduction="none").mean()


@pytest.mark.parametrize(
    ("tail", "loss"),
    [
        ([nn.Sigmoid(), Permuted()], F.binary_cross_entropy),
        ([nn.Sigmoid()], lambda output, target: 2 * F.binary_cross_entropy(output, target)),
        ([nn.LogSoftmax(1)], likelihood_by_hand),
        ([nn.LogSoftmax(1), Permuted()], likelihood_by_hand),
        ([Logarithm()], likelihood_by_hand),
    ],
)
@pytest.mark.slow
def test_a_links_second_derivative_counts_once(tail, loss):
    (body, x), (y, _) = ref.mlp(), ref.cross_entropy()
    model, hot = nn.Sequential(*body, *tail), F.one_hot(y).double()
    objective = Objective(model, loss, (x, hot))
    blocks = ref.hessian_blocks(model, x, lambda output: loss(output, hot))
    close(curvature(objective), torch.block_diag(*blocks.values()))
    close(curvature(objective, residual="zero"), camber.GGN(objective).block_diagonal().to_dense())


def test_chosen_parameters_and_staleness():
    (model, x), (_, loss) = ref.mlp(), ref.cross_entropy()
    model.requires_grad_(False)
    Q = curvature(classifier(model, x, params="2.weight"))
    close(Q, ref.hessian_blocks(model, x, loss)["2.weight"])
    model[0].weight.data *= 2
    with pytest.raises(CamberError, match="changed"):
        Q @ torch.ones(20)


class Called(nn.Module):
    def __init__(self, model, skip=False):
        super().__init__()
        self.first, self.second, self.last = model[0], model[2], model[5]
        self.tanh, self.skip = model[4], skip

    def forward(self, x):
        hidden = self.first(x) + x[:, :4] if self.skip else self.first(x)
        return self.last(self.tanh(F.relu(self.second(torch.sigmoid(hidden)))))


def test_kfra_is_the_averaged_recursion_without_residuals():
    (model, x), (_, loss) = ref.mlp(), ref.cross_entropy()
    K = kfra(classifier(model, x), camber.KFRA())
    for name, block in ref.recursion(model, x, loss, "zero", "outer", "outer")[1].items():
        close(K.blocks[name], block)
    close(kfra(classifier(Called(model), x), camber.KFRA()), K.to_dense())
    assert K.blocks["0.weight"].parts[0].output is K.blocks["0.bias"].parts[0].output


def test_factors_of_batches_are_weighted_as_one_batch():
    model, x, (y, _) = nn.Linear(9, 3).double(), torch.randn(4, 9).double(), ref.cross_entropy()
    cut = Objective(model, nn.CrossEntropyLoss(), [(x[:3], y[:3]), (x[3:], y[3:])])
    expected = kfra(classifier(model, x), camber.KFRA()).to_dense()
    close(kfra(cut, camber.KFRA()), expected)
    close(curvature(cut, **AVERAGED), expected)


LAYERS = {
    "linear": (lambda: nn.Linear(3, 2), lambda: torch.randn(4, 2, 3).double()),
    "grouped": (
        lambda: nn.Conv2d(4, 4, 2, padding=1, padding_mode="reflect", groups=2),
        lambda: torch.randn(4, 4, 2, 2).double(),
    ),
    "transposed": (
        lambda: nn.ConvTranspose1d(4, 6, 2, stride=2, groups=2),
        lambda: torch.randn(4, 4, 2).double(),
    ),
    "same": (
        lambda: nn.Conv1d(2, 2, 2, padding="same", padding_mode="circular", dilation=3),
        lambda: torch.randn(4, 2, 5).double(),
    ),
    "strided": (
        lambda: nn.Conv2d(1, 2, (3, 2), stride=(2, 1), padding=(1, 0)),
        lambda: torch.randn(4, 1, 4, 3).double(),
    ),
    "cropped": (
        lambda: nn.ConvTranspose1d(2, 2, 3, stride=2, padding=2, output_padding=1, dilation=2),
        lambda: torch.randn(4, 2, 3).double(),
    ),
    "embedding": (lambda: nn.Embedding(5, 2, padding_idx=0), lambda: torch.randint(5, (4, 3))),
    "norm": (lambda: nn.LayerNorm(3, bias=False), lambda: torch.randn(4, 3).double()),
}


@pytest.mark.parametrize("name", LAYERS)
def test_expanded_joint_factors_are_exact_for_a_squared_error_at_each_position(name):
    layer, x = LAYERS[name][0]().double(), LAYERS[name][1]()
    y = torch.randn_like(layer(x))
    objective = Objective(layer, nn.MSELoss(), (x, y))
    dense = camber.exact_hessian(F.mse_loss(layer(x), y), list(layer.parameters()))
    close(kfra(objective, camber.KFRA(bias="joint")), dense)
    close(kfra(objective, camber.KFRA(max_factor=1)), dense.diagonal().diag())
    in_batches = Objective(layer, nn.MSELoss(), [(x[:1], y[:1]), (x[1:], y[1:])])
    close(kfra(in_batches, camber.KFRA(bias="joint")), dense)


@pytest.mark.parametrize("name", ["linear", "grouped", "transposed"])
def test_reduced_factors_are_exact_after_mean_pooling(name):
    layer, x = LAYERS[name][0]().double(), LAYERS[name][1]()

    def forward(model, batch):
        output = model(batch[0])
        return output.mean(1) if name == "linear" else output.flatten(2).mean(2), batch[1]

    y = torch.randn_like(forward(layer, (x, None))[0])
    objective = Objective(layer, nn.MSELoss(), (x, y), forward=forward)
    dense = camber.exact_hessian(F.mse_loss(*forward(layer, (x, y))), list(layer.parameters()))
    close(kfra(objective, camber.KFRA(sharing="reduce", bias="joint")), dense)


def test_kfra_equals_backpack():
    backpack = pytest.importorskip("backpack")
    convolution = [nn.Conv2d(1, 2, 2), nn.Tanh(), nn.MaxPool2d(2, 1), nn.Conv2d(2, 2, 2)]
    model = nn.Sequential(*convolution, nn.Sigmoid(), nn.Flatten(), nn.Linear(8, 3))
    x = torch.randn(4, 1, 5, 5)
    K = kfra(classifier(model, x), camber.KFRA(), backpack_convention=True)
    loss = backpack.extend(nn.CrossEntropyLoss())(backpack.extend(model)(x), ref.cross_entropy()[0])
    with backpack.backpack(backpack.extensions.KFRA()):
        loss.backward()
    for name, parameter in model.named_parameters():
        for ours, theirs in zip(K.blocks[name].factors, parameter.kfra, strict=False):
            torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-7)


def test_kfra_refuses_what_is_no_chain():
    model, x = ref.mlp()
    shared = nn.Linear(6, 6).double()
    others = [
        Called(model, skip=True),
        nn.Sequential(shared, nn.Tanh(), shared, model),
        nn.Sequential(shared, nn.BatchNorm1d(6).double(), model),
    ]
    for other in others:
        with pytest.raises(CamberError, match="KFLR"):
            kfra(classifier(other, x), camber.KFRA())
    with pytest.raises(CamberError, match="empirical"):
        kfra(classifier(model, x), camber.KFRA(empirical=True))
