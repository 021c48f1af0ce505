"""Influence with EKFAC beside kronfluence, in seconds."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import camber
from benchmarks import workloads
from benchmarks.influence_peer import Kronfluence, tracked
from benchmarks.measuring import print_table, seconds

QUERIES = (10, 100)
STAGES = ("Factors", *(f"{count} queries" for count in QUERIES), "Self-influence")


def images(model, shape, count):
    return model.eval(), torch.randn(count, *shape), torch.randint(10, (count,))


def mlp(count):
    return images(nn.Sequential(*workloads.perceptron(784, 256, 128, 10)), (784,), count)


def cnn(count):
    return images(workloads.cnn()[0], (3, 32, 32), count)


def gpt(count):
    blocks = [workloads.Decoder(width=128) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(1024, 128), *blocks, nn.LayerNorm(128), nn.Linear(128, 1024))
    return model.eval(), *torch.randint(1024, (2, count, 64))


PROBLEMS = {"mlp": (mlp, 4096, 256), "cnn": (cnn, 512, 64), "gpt": (gpt, 512, 32)}  # N, batch


class Camber:
    """The same job as `Kronfluence`: the same parameters, blocks, loader and damping."""

    def __init__(self, model, train, batch_size):
        self._model, self._train, self._batch_size = model, train, batch_size

    def _objective(self, tensors, batch_size):
        loader = DataLoader(TensorDataset(*tensors), batch_size)
        loss = workloads.FlatCrossEntropy(reduction="sum")
        return camber.Objective(self._model, loss, loader, params=tracked(self._model))

    def fit(self):
        train = self._objective(self._train, self._batch_size)
        self._influence = camber.Influence(train, camber.EKFAC(bias="joint"))

    def scores(self, queries):
        return self._influence.scores(self._objective(queries, len(queries[0])))

    def self_scores(self):
        return self._influence.self_scores()


def stages(contender, x, y):
    """A call for each of `STAGES`. The last samples are the queries."""
    scores = [lambda q=q: contender.scores((x[-q:], y[-q:])) for q in QUERIES]
    return [contender.fit, *scores, contender.self_scores]


def measure(name, clock=lambda call: seconds(call, "cpu")):
    """For each stage, the times of camber and of kronfluence, which take turns."""
    build, count, batch_size = PROBLEMS[name]
    torch.manual_seed(0)
    model, x, y = build(count + max(QUERIES))
    both = [kind(model, (x[:count], y[:count]), batch_size) for kind in (Camber, Kronfluence)]
    turns = zip(*(stages(contender, x, y) for contender in both), strict=True)
    return [[clock(call) for call in calls] for calls in turns]


def warm_up():
    """Both libraries import modules on their first call."""
    model, x, y = images(nn.Sequential(nn.Linear(4, 10)), (4,), max(QUERIES))
    for kind in (Camber, Kronfluence):
        for call in stages(kind(model, (x, y), 50), x, y):
            call()


def main(options):
    warm_up()
    rows = []
    for name in (name for name in options.workloads if name in PROBLEMS):
        times = measure(name)
        times.append([first + second for first, second in zip(times[0], times[2], strict=True)])
        cells = [f"{ours:.2f} / {theirs:.2f} ({theirs / ours:.1f}×)" for ours, theirs in times]
        rows.append([f"{name}, {PROBLEMS[name][1]:,} samples", *cells])
    print_table(["camber / kronfluence", *STAGES, "Factors and 100 queries"], rows)
