"""One epoch of a small CNN on Fashion-MNIST: camber's defaults beside tuned SGD and Adam."""

import torch
from torch import nn
from training_runs import Experiment, arguments, sgd

from camber import optim


def cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 20, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(20, 50, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(800, 500), nn.ReLU(), nn.Linear(500, 10)),
    )


def main() -> None:
    given = arguments(__doc__, "training_cnn")
    experiment = Experiment(cnn, 128, 469, 26, (234, 469), given.data, given.record)
    results = experiment.tuned("SGD", sgd, (0.02, 0.05, 0.1))
    results |= experiment.tuned("Adam", torch.optim.Adam, (0.001, 0.002, 0.004, 0.008))
    for build in (optim.KFAC, optim.LineSearch, optim.DiagNewton):
        results[build.__name__] = experiment.over_seeds(build.__name__, build)
    experiment.report(results, given.figure)


if __name__ == "__main__":
    main()
