"""The same user code on the real BackPACK and on camber."""

import copy
import importlib
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from camber import CamberWarning
from tests.compat.references import close

pytest.importorskip("backpack")
pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook", "ignore:Using a non-tuple")

PACKAGES = ("backpack", "camber.compat.backpack")
AVERAGED = ("sum", "average", "E[J^T E(H) J]")
EXACT = [
    ("BatchGrad",), ("BatchGrad", [3, 0, 3]), ("BatchL2Grad",), ("SumGradSquared",), ("Variance",),
    ("DiagGGNExact",), ("BatchDiagGGNExact",), ("DiagHessian",), ("BatchDiagHessian",),
    ("SqrtGGNExact",), ("SqrtGGNExact", [2, 2, 1]), ("KFLR",), ("KFRA",), ("HMP",), ("GGNMP",),
    ("HBP", "hessian", *AVERAGED), ("HBP", "pch-abs", *AVERAGED), ("HBP", "pch-clip", *AVERAGED),
]  # fmt: skip


@pytest.fixture(autouse=True)
def _float64():
    """BackPACK makes some of its own tensors in the default type."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def library(package, *submodules):
    found = {
        name.split(".")[-1]: importlib.import_module(f"{package}.{name}") for name in submodules
    }
    return SimpleNamespace(**{**vars(importlib.import_module(package)), **found})


def cnn(activation=nn.Tanh):
    layers = [nn.Conv2d(2, 3, 2, padding=1), activation(), nn.MaxPool2d(2), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(12, 4), nn.Sigmoid(), nn.Linear(4, 3))
    return model, torch.randn(5, 2, 4, 4)


def loss_and_target(kind, reduction):
    if kind == "cross_entropy":
        return nn.CrossEntropyLoss(reduction=reduction), torch.randint(3, (5,))
    return nn.MSELoss(reduction=reduction), torch.randn(5, 3)


def results(package, model, loss, x, y, name, *arguments):
    bp = library(package)
    model, loss = bp.extend(copy.deepcopy(model)), bp.extend(copy.deepcopy(loss))
    extension = getattr(bp.extensions, name)(*arguments)
    torch.manual_seed(1)
    value = loss(model(x), y)
    with bp.backpack(extension):
        value.backward()
    found = []
    for parameter in model.parameters():
        result = getattr(parameter, extension.savefield)
        if callable(result):
            result = result(torch.arange(2.0 * parameter.numel()).sin().view(2, *parameter.shape))
        found += [parameter.grad, *(result if isinstance(result, list) else [result])]
    return found


def assert_same(*problem, tolerance=1e-9):
    theirs, ours = (results(package, *problem) for package in PACKAGES)
    for found, expected in zip(ours, theirs, strict=True):
        close(found, expected.detach(), tolerance)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("kind", ["cross_entropy", "squared_error"])
@pytest.mark.parametrize("extension", EXACT, ids=lambda e: "-".join(map(str, e[:2])))
def test_exact_extensions(extension, kind, reduction):
    # BackPACK's HBP takes a curved activation on vectors only.
    model, x = cnn(nn.ReLU if extension[0] == "HBP" else nn.Tanh)
    loss, y = loss_and_target(kind, reduction)
    assert_same(model, loss, x, y, *extension)


@pytest.mark.parametrize("modify", ["clip", "abs"])
def test_pchmp_without_curved_layers(modify):
    model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3))
    loss, y = loss_and_target("cross_entropy", "mean")
    assert_same(model, loss, torch.randn(5, 4), y, "PCHMP", "pchmp", modify)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("kind", ["cross_entropy", "squared_error"])
@pytest.mark.parametrize("name", ["DiagGGNMC", "BatchDiagGGNMC", "KFAC", "SqrtGGNMC"])
def test_sampled_extensions(name, kind, reduction):
    model = nn.Sequential(nn.Linear(4, 2), nn.Tanh(), nn.Linear(2, 3))
    (loss, y), x = loss_and_target(kind, reduction), torch.randn(5, 4)
    theirs, ours = (results(package, model, loss, x, y, name, 300) for package in PACKAGES)
    for found, expected in zip(ours, theirs, strict=True):
        assert found.shape == expected.shape
        if name == "SqrtGGNMC" and len(found) == 300:
            found, expected = found.square().sum((0, 1)), expected.square().sum((0, 1))
        close(found, expected.detach(), 0.3)


@pytest.mark.parametrize("name", ["BatchGrad", "DiagGGNExact", "SqrtGGNExact", "BatchDiagHessian"])
def test_label_positions_and_binary_losses(name):
    model, x = nn.Sequential(nn.Conv1d(2, 3, 2), nn.Tanh()), torch.randn(4, 2, 3)
    assert_same(model, nn.CrossEntropyLoss(), x, torch.randint(3, (4, 2)), name)
    model, x = nn.Sequential(nn.Linear(3, 2), nn.Tanh(), nn.Linear(2, 1)), x[:, 0]
    assert_same(model, nn.BCEWithLogitsLoss(), x, torch.randint(2, (4, 1)).double(), name)


@pytest.mark.parametrize("name", ["BatchGrad", "DiagGGNExact", "KFRA", "HMP"])
def test_dropout_masks_are_the_users(name):
    (model, x), (loss, y) = cnn(nn.Dropout), loss_and_target("cross_entropy", "mean")
    assert_same(model, loss, x, y, name)


def test_batch_norm_in_training_mode():
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3))
    (loss, y), x = loss_and_target("cross_entropy", "mean"), torch.randn(5, 4)
    with pytest.warns(CamberWarning, match="split by row"):
        assert_same(model, loss, x, y, "BatchGrad")
    assert_same(model, loss, x, y, "HMP")
    assert_same(model, loss, x, y, "GGNMP")


@pytest.mark.filterwarnings("ignore:The Kronecker factors:UserWarning")
def test_transposed_convolution():
    model = nn.Sequential(nn.ConvTranspose1d(2, 3, 2), nn.Flatten(), nn.Linear(12, 3))
    (loss, y), x = loss_and_target("cross_entropy", "mean"), torch.randn(5, 2, 3)
    for name in ("KFLR", "KFRA"):
        with pytest.warns(CamberWarning, match="swapped"):
            assert_same(model, loss, x, y, name)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.usefixtures("_without_cudnn")
def test_custom_modules(dtype):
    torch.set_default_dtype(dtype)

    def run(package):
        names = ["branching", "pad", "permute", "reduce_tuple", "scale_module", "slicing"]
        bp = library(package, *(f"custom_module.{name}" for name in names))
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Embedding(7, 3),
            nn.LSTM(3, 4, batch_first=True),
            bp.reduce_tuple.ReduceTuple(0),
            bp.permute.Permute(0, 2, 1),
            bp.pad.Pad((1, 0)),
            bp.slicing.Slicing((slice(None), slice(None), -1)),
            bp.branching.Parallel(nn.Linear(4, 4), bp.scale_module.ScaleModule(0.5)),
        )
        problem = (
            package,
            model,
            nn.CrossEntropyLoss(),
            torch.randint(7, (5, 3)),
            torch.randint(4, (5,)),
        )
        return [*model.state_dict()], results(*problem, "BatchGrad") + results(
            *problem, "DiagGGNExact"
        )

    (names, theirs), (our_names, ours) = map(run, PACKAGES)
    assert names == our_names
    for found, expected in zip(ours, theirs, strict=True):
        close(found, expected.detach(), 1e-9 if dtype == torch.float64 else 1e-4)


def test_extension_hook():
    (model, x), (loss, y) = cnn(), loss_and_target("cross_entropy", "mean")

    def run(package):
        bp, seen = library(package), []

        def hook(module):
            norms = [float(p.batch_l2.sum()) for p in module.parameters()]
            sums = [float(module.input0.detach().sum()), float(module.output.detach().sum())]
            seen.append((type(module), pytest.approx(norms + sums)))

        value = bp.extend(copy.deepcopy(loss))(bp.extend(copy.deepcopy(model))(x), y)
        with bp.backpack(bp.extensions.BatchL2Grad(), extension_hook=hook):
            value.backward()
        return seen

    theirs, ours = map(run, PACKAGES)
    assert [(kind, values.expected) for kind, values in ours] == theirs


def test_functions():
    (model, x), (loss, y) = cnn(), loss_and_target("cross_entropy", "mean")
    params, output = list(model.parameters()), model(x)
    value, flat = loss(output, y), torch.randn(sum(p.numel() for p in params))
    factors = [m @ m.T for m in (torch.randn(3, 3), torch.randn(4, 4))]
    w, matrix = torch.randn_like(output), torch.randn(12, 2)
    grouped = nn.Conv2d(2, 4, (2, 3), stride=2, padding=1, groups=2)

    def run(package):
        products = [f"hessianfree.{name}" for name in ("hvp", "ggnvp", "rop", "lop")]
        utils = [f"utils.{n}" for n in ("convert_parameters", "kroneckers", "conv", "subsampling")]
        bp = library(package, *products, *utils)
        v = bp.convert_parameters.vector_to_parameter_list(flat, params)
        slopes = torch.autograd.grad(value, params, create_graph=True)
        return [
            *bp.hvp.hessian_vector_product(value, params, v),
            *bp.hvp.hessian_vector_product(value, params, v, slopes),
            *bp.ggnvp.ggn_vector_product(value, output, model, v),
            *bp.rop.jacobian_vector_product(output, params, v),
            *bp.lop.transposed_jacobian_vector_product(output, params, w),
            bp.kroneckers.kfacs_to_mat(factors),
            bp.kroneckers.kfac_mat_prod(factors)(matrix),
            bp.kroneckers.inv_kfac_mat_prod(factors, 0.1)(matrix[:, 0].contiguous()),
            bp.kroneckers.apply_inv_kfac_mat_prod(factors, matrix, [0.1, 0.2]),
            bp.conv.unfold_input(grouped, x),
            bp.subsampling.subsample(x, 2, [3, 0]),
        ]

    theirs, ours = map(run, PACKAGES)
    for found, expected in zip(ours, theirs, strict=True):
        close(found, expected)
