"""A Laplace approximation of a Fashion-MNIST CNN, from Kronecker factors.

The posterior is N(θ, (N·K + δI)⁻¹) (Ritter, Botev and Barber 2018). The marginal likelihood chooses
the prior precision δ, so no validation data is needed. Predictions average the linearised network
over the posterior (Immer, Korzepa and Bauer 2021).

    python -m examples.laplace [--small] [--data FOLDER] [--plot laplace.png]
"""

import math

import torch
import torch.nn.functional as F

import camber
from examples import fashion
from examples.common import figure, parser


def log_evidence(model, summed_loss, curvature, precision):
    """The logarithm of the marginal likelihood under the prior N(0, I / precision)."""
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    log_prior = len(weights) * math.log(precision) - precision * weights.square().sum()
    return float((log_prior - curvature.logdet(precision)) / 2 - summed_loss)


def reliability(probabilities, labels, bins=10):
    """The mean confidence and the accuracy in bins of equal size."""
    confidence, predicted = probabilities.max(1)
    pairs = torch.stack([confidence, (predicted == labels).float()], 1)[confidence.argsort()]
    return torch.stack([part.mean(0) for part in pairs.chunk(bins)]).T


def scores(probabilities, labels):
    confidence, accuracy = reliability(probabilities, labels)
    return {
        "accuracy": float(accuracy.mean()),
        "confidence": float(confidence.mean()),
        "log loss": float(F.nll_loss(probabilities.log(), labels)),
        "calibration error": float((confidence - accuracy).abs().mean()),
    }


def main(argv=None):
    arguments = parser(__doc__, plot=True, images=True).parse_args(argv)
    count, epochs, draws = (500, 25, 20) if arguments.small else (10_000, 20, 50)
    torch.manual_seed(0)
    x, y = fashion.images("train", count, arguments.data)
    test_x, test_y = fashion.images("test", count, arguments.data)
    model = fashion.trained_cnn(x, y, epochs)

    objective = camber.Objective(model, F.cross_entropy, fashion.batches(x, y))
    loss, kflr = camber.collect(objective, camber.Loss(), camber.KFLR(bias="joint"))
    curvature = count * kflr  # of the summed loss
    grid = torch.logspace(-1, 3, 33).tolist()
    evidence = {value: log_evidence(model, count * loss, curvature, value) for value in grid}
    precision = max(evidence, key=evidence.get)
    print(f"prior precision {precision:.3g}, log marginal likelihood {evidence[precision]:.0f}")

    test = camber.Objective(model, F.cross_entropy, fashion.batches(test_x, test_y))
    jacobian, logits = camber.Jacobian(test), model(test_x).detach()
    shifts = (jacobian @ curvature.sample(precision, seed=seed) for seed in range(draws))
    predictions = {
        "point estimate": logits.softmax(1),
        "Laplace": sum((logits + shift.view_as(logits)).softmax(1) for shift in shifts) / draws,
    }
    results = {name: scores(prediction, test_y) for name, prediction in predictions.items()}
    for name, result in results.items():
        print(f"{name}:", ", ".join(f"{key} {value:.3f}" for key, value in result.items()))

    if arguments.plot:
        with figure(arguments.plot, 2) as (left, right):
            left.plot(grid, list(evidence.values()))
            left.axvline(precision, color="grey", linestyle=":")
            left.set(xscale="log", xlabel="Prior precision", ylabel="Log marginal likelihood")
            right.axline((1, 1), slope=1, color="grey", linestyle=":")
            for name, prediction in predictions.items():
                right.plot(*reliability(prediction, test_y), marker="o", label=name)
            right.set(xlabel="Confidence", ylabel="Test accuracy")
            right.legend()
    return {"evidence": evidence, "precision": precision, **results}


if __name__ == "__main__":
    main()
