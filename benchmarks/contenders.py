"""Each row of the comparison as a call for camber and for each peer that can run it.

A quantity's call includes the gradient. A product's call is a repeated product, as an eigensolver
sees it. A contender is a function that builds its call, so that building can be measured too.
"""

import copy
from functools import partial

import backpack
import curvlinops
import hessian_eigenthings
import torch
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from scipy.sparse.linalg import eigsh
from torch import nn

import camber

QUANTITIES = {
    "per-sample gradients": (camber.SampleGradients(), "BatchGrad"),
    "per-sample norms": (camber.SampleSquaredNorms(), "BatchL2Grad"),
    "variance": (camber.Variance(), "Variance"),
    "sampled GGN diagonal": (camber.DiagGGN(samples=1), "DiagGGNMC"),
    "exact GGN diagonal": (camber.DiagGGN(), "DiagGGNExact"),
    "KFAC": (camber.KFAC(), "KFAC"),
    "KFLR": (camber.KFLR(), "KFLR"),
}
PRODUCTS = {
    "Hessian product": (camber.Hessian, curvlinops.HessianLinearOperator),
    "GGN product": (camber.GGN, curvlinops.GGNLinearOperator),
}
KRONECKER = "KFAC", "KFLR"
SPECTRUM = "top 10 eigenvalues"
_ALL = ["per-sample norms", "variance", "KFAC", *PRODUCTS]
ROWS = {
    "mlp": [*_ALL, "sampled GGN diagonal", "exact GGN diagonal", "KFLR", SPECTRUM],
    "cnn": [*_ALL, "sampled GGN diagonal", "exact GGN diagonal", "KFLR", "per-sample gradients"],
    "resnet": [*_ALL, "sampled GGN diagonal"],
    "gpt": _ALL,
}


def _curvlinops(kind, work):
    return kind(
        work.model, work.loss(), work.parameters, [(work.x, work.y)], check_deterministic=False
    )


def _products(work, row):
    vector = torch.randn(sum(p.numel() for p in work.parameters)).to(work.x.device)
    ours, theirs = PRODUCTS[row]

    def eigenthings():
        loss = hessian_eigenthings.supervised_loss(work.loss())
        return partial(
            hessian_eigenthings.HessianOperator(work.model, [(work.x, work.y)], loss).matvec, vector
        )

    found = {
        "camber": lambda: partial(ours(work.objective()).__matmul__, vector),
        "curvlinops": lambda: partial(_curvlinops(theirs, work).__matmul__, vector),
    }
    return found | ({"hessian-eigenthings": eigenthings} if row == "Hessian product" else {})


def _spectrum(work):
    def arpack():
        operator = _curvlinops(curvlinops.HessianLinearOperator, work).to_scipy()
        return eigsh(operator, 10, which="LA", tol=1e-3)

    return {
        "camber": lambda: lambda: camber.eigh(camber.Hessian(work.objective()), 10, tol=1e-3),
        "curvlinops": lambda: arpack,
    }


def _backpack(work, extension):
    model = backpack.extend(copy.deepcopy(work.model), use_converter=work.name == "resnet")
    loss = backpack.extend(nn.CrossEntropyLoss())

    def call():
        with backpack.backpack(getattr(backpack.extensions, extension)()):
            loss(model(work.x), work.y).backward()

    return call


def _curvlinops_factors(work, fisher_type):
    """It covers linear and convolutional layers alone."""
    layers = [m for m in work.model.modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    model = nn.Sequential(work.model, nn.Flatten(0, -2))
    options = {"num_data": len(work.x), "num_per_example_loss_terms": work.y[0].numel()}

    def call():
        work.gradient()
        curvlinops.KFACLinearOperator(
            model,
            nn.CrossEntropyLoss(),
            [p for layer in layers for p in layer.parameters()],
            [(work.x, work.y.flatten())],
            fisher_type=fisher_type,
            check_deterministic=False,
            **options,
        ).compute_kronecker_factors()

    return call


def _vmap(work, row):
    def one_loss(values, x, y):
        return work.loss()(torch.func.functional_call(work.model, values, x[None]), y[None])

    reduce = {
        "per-sample gradients": lambda rows: rows,
        "per-sample norms": lambda rows: rows.flatten(1).square().sum(1),
        "variance": lambda rows: rows.square().mean(0) - rows.mean(0).square(),
    }[row]
    values = {name: p.detach() for name, p in work.model.named_parameters()}
    gradients = torch.vmap(torch.func.grad(one_loss), (None, 0, 0))
    return lambda: [reduce(rows) for rows in gradients(values, work.x, work.y).values()]


def _opacus(work):
    model = GradSampleModuleFastGradientClipping(copy.deepcopy(work.model).train(), strict=False)

    def call():
        model.zero_grad(set_to_none=True)
        work.loss()(model(work.x), work.y).backward()
        return model.get_norm_sample()

    return call


def with_matrices(work, row):
    """A Kronecker row, and then every factor as a matrix, as the peers have it."""
    _, operator = camber.collect(work.objective(), camber.Gradient(), QUANTITIES[row][0])
    return [part.factors for part in operator.parts]


def contenders(work, row):
    """{name: () -> call}, with camber first."""
    if row in PRODUCTS:
        return _products(work, row)
    if row == SPECTRUM:
        return _spectrum(work)
    quantity, extension = QUANTITIES[row]
    found = {
        "camber": lambda: lambda: camber.collect(work.objective(), camber.Gradient(), quantity)
    }
    if work.name != "gpt" and (work.name, row) != ("resnet", "KFAC"):
        found["BackPACK"] = partial(_backpack, work, extension)
    if row in KRONECKER:
        found["curvlinops"] = partial(
            _curvlinops_factors, work, "mc" if row == "KFAC" else "type-2"
        )
    if work.name != "mlp" and row in ("per-sample gradients", "per-sample norms", "variance"):
        found["torch.func"] = partial(_vmap, work, row)
    if work.name != "resnet" and row == "per-sample norms":
        found["Opacus"] = partial(_opacus, work)
    return found
