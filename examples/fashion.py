"""Fashion-MNIST and a small CNN trained on it, for the examples that need them."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import fashion_mnist


def images(split, count, folder):
    """The first images and labels of a split."""
    return tuple(part[:count].clone() for part in fashion_mnist.load(split, folder))


def batches(x, y, size=500):
    return list(zip(x.split(size), y.split(size), strict=True))


def trained_cnn(x, y, epochs):
    model = nn.Sequential(
        nn.Conv2d(1, 16, 5, stride=2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(800, 64),
        nn.ReLU(),
        nn.Linear(64, 10),
    )
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(epochs):
        for chosen in torch.randperm(len(x)).split(100):
            optimizer.zero_grad()
            F.cross_entropy(model(x[chosen]), y[chosen]).backward()
            optimizer.step()
    return model
