"""Pruning a Fashion-MNIST CNN by its curvature diagonal, against pruning by magnitude.

At a minimum, removing a weight w with curvature h costs about h·w² / 2 (LeCun, Denker and Solla
1990). Weights are ranked across all layers and removed at once, with no retraining.

    python -m examples.pruning [--small] [--data FOLDER] [--plot pruning.png]
"""

import torch
import torch.nn.functional as F

import camber
from examples import fashion
from examples.common import figure, parser

SPARSITIES = (0.0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95)


@torch.no_grad()
def pruned_accuracy(model, saliency, sparsity, x, y):
    """The accuracy without that fraction of the weights. The model stays as it is."""
    threshold = torch.cat([part.flatten() for part in saliency.values()]).quantile(sparsity)
    kept = {name: model.get_parameter(name) * (saliency[name] >= threshold) for name in saliency}
    return float((torch.func.functional_call(model, kept, x).argmax(1) == y).float().mean())


def main(argv=None):
    arguments = parser(__doc__, plot=True, images=True).parse_args(argv)
    count, epochs = (2000, 5) if arguments.small else (10_000, 10)
    torch.manual_seed(0)
    x, y = fashion.images("train", count, arguments.data)
    test = fashion.images("test", count, arguments.data)
    model = fashion.trained_cnn(x, y, epochs)

    objective = camber.Objective(model, F.cross_entropy, fashion.batches(x, y), params="*.weight")
    diagonal = camber.collect(objective, camber.DiagGGN())
    squares = {name: model.get_parameter(name).detach().square() for name in diagonal}
    saliencies = {
        "curvature": {name: diagonal[name] * squares[name] / 2 for name in diagonal},
        "magnitude": squares,
    }
    accuracies = {
        method: {part: pruned_accuracy(model, saliency, part, *test) for part in SPARSITIES}
        for method, saliency in saliencies.items()
    }
    print("removed  ", *(f"{part:6.0%}" for part in SPARSITIES))
    for method, row in accuracies.items():
        print(method, *(f"{accuracy:6.1%}" for accuracy in row.values()))

    if arguments.plot:
        with figure(arguments.plot) as (axes,):
            for method, row in accuracies.items():
                axes.plot(SPARSITIES, list(row.values()), marker="o", label=f"by {method}")
            axes.set(xlabel="Fraction of weights removed", ylabel="Test accuracy")
            axes.legend()
    return accuracies


if __name__ == "__main__":
    main()
