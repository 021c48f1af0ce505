"""Small objectives, and reports on them."""

from functools import partial

import torch
from torch import nn

import camber
from camber.report.findings import Preview
from camber.report.measurement import measure
from camber.report.subject import Subject


def classifier(*, norm=False, classes=3):
    """A float64 network, and its inputs and targets."""
    torch.manual_seed(0)
    middle = [nn.BatchNorm1d(5)] if norm else []
    model = nn.Sequential(nn.Linear(4, 5), *middle, nn.Tanh(), nn.Linear(5, classes)).double()
    return model, torch.randn(23, 4).double(), torch.randint(classes, (23,))


def in_batches(x, y):
    return list(zip(x.split(10), y.split(10), strict=True))


class Deep(nn.Module):
    """Residual layers with long names."""

    def __init__(self, depth):
        super().__init__()
        block = partial(nn.Linear, 3, 3)
        self.encoder_blocks = nn.ModuleList(
            nn.ModuleDict({"feed_forward_projection": block()}) for _ in range(depth)
        )

    def forward(self, x):
        for block in self.encoder_blocks:
            x = x + 0.2 * block["feed_forward_projection"](x).tanh()
        return x


def deep_objective(depth):
    torch.manual_seed(0)
    data = torch.randn(12, 3), torch.randint(3, (12,))
    return camber.Objective(Deep(depth), nn.CrossEntropyLoss(), data)


def report_on(objective, effort="low"):
    return measure(Subject("A test", objective, lambda index: Preview(str(index))), effort)
