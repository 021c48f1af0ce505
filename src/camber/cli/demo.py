"""The demo's model and data. `digits-credit.txt` gives the source of the digits."""

import gzip
from dataclasses import replace
from importlib.resources import files
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from camber.cli.portion import portion
from camber.objective.objective import Objective
from camber.report.subject import Subject

_TRAINED_ON, _EPOCHS, _TRAINING_BATCH, _REPORT_BATCH = 1000, 20, 64, 500
_CREDIT = "Data: the UCI handwritten digits, by E. Alpaydin and C. Kaynak (CC BY 4.0)."


class DigitCNN(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, 8, 3, padding=1)
        self.conv2 = nn.Conv2d(8, 16, 3, padding=1)
        self.hidden = nn.Linear(16 * 4 * 4, 32)
        self.output = nn.Linear(32, 10)

    def forward(self, images: Tensor) -> Tensor:
        features = self.conv2(F.max_pool2d(self.conv1(images), 2).relu()).relu()
        return self.output(self.hidden(features.flatten(1)).relu())


def load_digits() -> tuple[Tensor, Tensor]:
    """The (N, 1, 8, 8) images, from 0 to 1, and their (N,) digits."""
    text = gzip.decompress(files("camber.cli").joinpath("digits.csv.gz").read_bytes()).decode()
    table = torch.from_numpy(np.loadtxt(text.splitlines(), delimiter=",", dtype=np.int64))
    return table[:, :-1].reshape(-1, 1, 8, 8) / 16, table[:, -1]


def subject(seed: int, group: Any) -> Subject:
    """Trains the network, with the global generator. The objective is its training loss."""
    pixels, labels = load_digits()
    (images, unseen), (digits, answers) = (x.tensor_split([_TRAINED_ON]) for x in (pixels, labels))
    model, loss = DigitCNN(), nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for _ in range(_EPOCHS):
        for chosen in torch.randperm(len(images)).tensor_split(len(images) // _TRAINING_BATCH):
            optimizer.zero_grad()
            loss(model(images[chosen]), digits[chosen]).backward()
            optimizer.step()
    accuracy = float((model(unseen).argmax(1) == answers).float().mean())
    data = list(zip(images.split(_REPORT_BATCH), digits.split(_REPORT_BATCH), strict=True))
    title = f"A small CNN on handwritten digits (test accuracy {accuracy:.1%})"
    whole = portion(title, Objective(model.eval(), loss, data, seed=seed), None, group)
    return replace(whole, credit=_CREDIT)
