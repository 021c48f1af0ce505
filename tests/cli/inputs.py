"""What the tests hand to the command."""

LINES = [
    "the cat sat on the mat",
    "a dog ran",
    "the café is <b>shut</b> on a monday and the dog sat",
    "hello",
    "a cat ran on",
    "the mat is shut",
]

SCRIPT = """
import argparse
import os

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import camber

generator = torch.Generator().manual_seed(1)
x = torch.randn(23, 4, generator=generator).double()
y = torch.randint(3, (23,), generator=generator)
own = slice(int(os.environ.get("RANK", 0)), None, int(os.environ.get("WORLD_SIZE", 1)))


def on(data, **options):
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)).double()
    return camber.Objective(model, nn.CrossEntropyLoss(), data, **options)


def build():
    return on(DataLoader(TensorDataset(x, y), 10))


def first_twelve():
    parser = argparse.ArgumentParser()
    parser.add_argument("--count", default=12)
    count = parser.parse_args().count
    return on((x[:count], y[:count]))


def stream():
    return on(zip(x.split(10), y.split(10)))


def sharded(group):
    return on((x[own], y[own]), group=group)


def sharded_without_group():
    return on((x[own], y[own]))


def needs_argument(width):
    return build()


def gives_model():
    return nn.Linear(1, 1)


def fails():
    return {}["checkpoint"]


def holds_nan():
    return on((x * torch.nan, y))


if __name__ == "__main__":
    raise SystemExit("not to be run")
"""
