"""A deep sigmoid MLP on Fashion-MNIST: block Newton steps on the plateau where SGD stalls.

It follows Dangel, Harmeling and Hennig (2020), with narrower layers.
"""

from functools import partial
from itertools import pairwise

import torch
from torch import nn
from training_runs import Experiment, arguments, sgd

from camber import optim

WIDTHS = (784, 128, 64, 64, 32, 32, 16, 10)
ALPHA = 0.02  # the paper solves (αI + (1 − α)Q)Δ = −g, with a rate of 0.1


def mlp() -> nn.Module:
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in pairwise(WIDTHS):
        linear = nn.Linear(inputs, outputs)
        nn.init.xavier_normal_(linear.weight)
        nn.init.zeros_(linear.bias)
        layers += [linear, nn.Sigmoid()]
    return nn.Sequential(*layers[:-1])


def main() -> None:
    given = arguments(__doc__, "training_plateau")
    experiment = Experiment(mlp, 500, 360, 12, (240, 360), given.data, given.record)
    results = experiment.tuned("SGD", sgd, (0.03, 0.1, 0.3, 1.0, 3.0))
    results |= experiment.tuned("Adam", torch.optim.Adam, (0.003, 0.01, 0.03))
    newton = partial(
        optim.NewtonCG,
        lr=0.1 / (1 - ALPHA),
        damping=ALPHA / (1 - ALPHA),
        curvature="hbp",
        residual="abs",
        average_input="mean",
        average_params="mean",
    )
    for split in (1, 4, 16):
        results[f"NewtonCG, split {split}"] = experiment.over_seeds("NewtonCG", newton, split=split)
    experiment.report(results, given.figure)


if __name__ == "__main__":
    main()
