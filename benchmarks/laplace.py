"""Laplace beside laplace-torch, and the tangent kernel beside torch.func."""

import copy
import warnings

import torch
from torch import nn
from torch.func import functional_call, jacrev, vmap
from torch.utils.data import DataLoader, TensorDataset

import camber
from benchmarks.measuring import fastest, peak_bytes, print_table, seconds
from benchmarks.workloads import perceptron

STRUCTURES = {"kron": camber.KFLR(), "diag": camber.DiagGGN(), "full": "full"}
ROUNDS = 2


def mlp():
    return nn.Sequential(*perceptron(784, 128, 128, 10)), (784,)


def small_mlp():
    return nn.Sequential(*perceptron(32, 32, 10)), (32,)


def cnn():
    """That of the examples."""
    convolutions = nn.Conv2d(1, 16, 5, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()
    return nn.Sequential(*convolutions, nn.Flatten(), *perceptron(800, 64, 10)), (1, 28, 28)


def load(build, samples):
    torch.manual_seed(0)
    model, shape = build()
    name = f"{build.__name__.replace('_', ' ')}, {sum(p.numel() for p in model.parameters()):,}"
    return name, model, torch.randn(samples, *shape), torch.randint(10, (samples,))


def compared(ours, *theirs):
    """Both times in milliseconds and their ratio. The results must agree."""
    results = {}
    calls = {i: lambda i=i, f=f: results.update({i: f()}) for i, f in enumerate((ours, *theirs))}
    own, *others = fastest(calls, ROUNDS, "cpu").values()
    for found in results.values():
        assert (found - results[0]).norm() <= 1e-3 * results[0].norm()
    return f"{own * 1e3:,.0f}", f"{min(others) * 1e3:,.0f}", f"{min(others) / own:.1f}"


def posterior_row(build, structure):
    """Fitting includes the evidence, for which both decompose their factors."""
    from laplace import Laplace
    from laplace.curvature import BackPackGGN

    name, model, x, y = load(build, 512)
    copied = copy.deepcopy(model)  # BackPACK leaves hooks on it.
    loader, new, fitted = DataLoader(TensorDataset(x, y), 128), torch.randn_like(x[:32]), {}
    # Its default backend forms the Jacobian for the diagonal, which takes a hundred times as long.
    backend = {"backend": BackPackGGN} if structure == "diag" else {}

    def ours():
        train = camber.Objective(model, nn.CrossEntropyLoss(), loader)
        fitted["ours"] = camber.Laplace(train, STRUCTURES[structure])
        return fitted["ours"].log_evidence()

    def theirs():
        fitted["theirs"] = Laplace(copied, "classification", "all", structure, **backend)
        fitted["theirs"].fit(loader)
        return fitted["theirs"].log_marginal_likelihood().detach()

    fitting = compared(ours, theirs)
    predicting = compared(
        lambda: fitted["ours"].predict(new).probabilities, lambda: fitted["theirs"](new)
    )
    return name, structure, *fitting, *predicting


def kernel_row(build, samples, outputs):
    """torch.func contracts two Jacobians."""
    name, model, x, _ = load(build, 2 * samples)
    (first, second), values = x.chunk(2), {n: p.detach() for n, p in model.named_parameters()}

    def single(values, sample):
        return functional_call(model, values, sample[None])[0]

    def contracted(product):
        sides = (vmap(jacrev(single), (None, 0))(values, own).values() for own in (first, second))
        return sum(product(a.flatten(2), b.flatten(2)) for a, b in zip(*sides, strict=True))

    def by_einsum():
        pattern = {"full": "ncp,mdp->ncmd", "trace": "ncp,mcp->nm"}[outputs]
        kernel = contracted(lambda a, b: torch.einsum(pattern, a, b))
        return kernel.flatten(0, 1).flatten(1) if outputs == "full" else kernel

    def ours():
        return camber.ntk(*(camber.Objective(model, data=own) for own in (first, second)), outputs)

    return name, f"{samples} × {samples}", outputs, *compared(ours, by_einsum)


def dense_rows():
    name, model, x, y = load(small_mlp, 128)
    objective = camber.Objective(model, nn.CrossEntropyLoss(), (x, y))
    jacobian = camber.Jacobian(objective)
    for label, A in {"J @ J.T": jacobian @ jacobian.T, "GGN": camber.GGN(objective)}.items():
        yield name, label, *compared(A.to_dense, lambda A=A: A @ torch.eye(A.shape[1]))


def many_classes_row():
    torch.manual_seed(0)
    model = nn.Sequential(*perceptron(2048, 2048, 2048, 1000))
    x, y = torch.randn(256, 2048), torch.randint(1000, (256,))
    train = camber.Objective(model, nn.CrossEntropyLoss(), (x, y), memory=1e9)
    posterior, elapsed = camber.Laplace(train, camber.KFAC()), []
    peak = peak_bytes(
        lambda: elapsed.append(seconds(lambda: posterior.predict(x[:16]), "cpu")), "cpu"
    )
    size = train.layout.size
    return f"{size:,}", f"{elapsed[0]:.0f}", f"{peak / 1e6:,.0f}", f"{16 * 1000 * size * 4e-6:,.0f}"


def main(options):
    warnings.filterwarnings("ignore", module="laplace")
    times = ["camber, ms", "laplace-torch, ms", "Ratio"]
    cases = [(mlp, "kron"), (cnn, "kron"), (mlp, "diag"), (cnn, "diag"), (small_mlp, "full")]
    print_table(
        [
            "Model, parameters",
            "Structure",
            f"Fit: {times[0]}",
            *times[1:],
            f"Predict: {times[0]}",
            *times[1:],
        ],
        (posterior_row(*case) for case in cases),
    )
    print_table(
        ["Model, parameters", "Samples", "Outputs", "ntk, ms", "torch.func, ms", "Ratio"],
        (kernel_row(build, 64, outputs) for build in (mlp, cnn) for outputs in ("full", "trace")),
    )
    print_table(
        ["Model, parameters", "Matrix", "to_dense, ms", "By products, ms", "Ratio"], dense_rows()
    )
    print_table(
        ["Parameters", "Variances of 16 × 1,000 outputs, s", "Peak, MB", "Their Jacobian, MB"],
        [many_classes_row()],
    )
