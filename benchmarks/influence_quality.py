"""How well scores predict retraining, and find flipped labels, for an MLP on Fashion-MNIST.

python -m benchmarks.influence_quality
"""

import tempfile
import time
from functools import partial

import torch
from torch import nn
from torch.func import functional_call, stack_module_state
from torch.nn import functional as F

import camber
from benchmarks import fashion_mnist
from benchmarks.influence_peer import Kronfluence
from benchmarks.measuring import print_table
from benchmarks.workloads import perceptron

SAMPLES, QUERIES, SUBSETS, RUNS, FLIPPED = 2000, 50, 100, 3, 200
EPOCHS, BATCH, RATE, DECAY = 20, 100, 0.03, 1e-3
TOGETHER = 10  # models in one batched training run


def network():
    return nn.Sequential(*perceptron(784, 64, 32, 10))


def train(x, y, kept):
    """A model for each row of positions, trained on those samples by SGD with momentum."""
    models = [network() for _ in kept]
    weights = stack_module_state(models)[0]
    run = torch.vmap(partial(functional_call, models[0]))
    optimizer = torch.optim.SGD(weights.values(), RATE, momentum=0.9, weight_decay=DECAY)
    for epoch in range(EPOCHS):
        optimizer.param_groups[0]["lr"] = RATE * (1 - epoch / EPOCHS)
        for chosen in kept.gather(1, torch.rand(kept.shape).argsort()).split(BATCH, 1):
            optimizer.zero_grad()
            loss = F.cross_entropy(run(weights, x[chosen]).mT, y[chosen], reduction="sum")
            (loss / BATCH).backward()
            optimizer.step()
    for index, model in enumerate(models):
        model.load_state_dict({name: stack[index] for name, stack in weights.items()})
    return models


def retrained_losses(x, y, queries):
    """The (S, N) masks of random halves, and the (S, Q) losses after training, averaged by run."""
    kept = torch.rand(SUBSETS, SAMPLES).argsort()[:, : SAMPLES // 2]
    models = (m for part in kept.repeat(RUNS, 1).split(TOGETHER) for m in train(x, y, part))
    losses = [F.cross_entropy(m(queries[0]), queries[1], reduction="none").detach() for m in models]
    masks = torch.zeros(SUBSETS, SAMPLES, dtype=torch.bool).scatter_(1, kept, True)
    return masks, torch.stack(losses).view(RUNS, SUBSETS, QUERIES).mean(0)


def objective(model, x, y):
    data = list(zip(x.split(500), y.split(500), strict=True))
    return camber.Objective(model, nn.CrossEntropyLoss(), data)


def methods(model, x, y, folder):
    """Functions that prepare each method. A method has `scores`, and perhaps `self_scores`."""
    whole = objective(model, x, y)
    return {
        "Plain inner products": lambda: camber.Influence(whole, None),
        "Index of plain gradients, rank 16": lambda: camber.Influence(whole, None).index(folder()),
        "Index with EKFAC, rank 16": lambda: camber.Influence(whole).index(folder()),
        "Index with EKFAC, rank 64": lambda: camber.Influence(whole).index(folder(), 64),
        "EKFAC": lambda: camber.Influence(whole),
        "kronfluence's EKFAC": lambda: Kronfluence(model, (x, y), 250).fit(),
        "EKFAC, damping 0.01": lambda: camber.Influence(whole, damping=0.01),
        "Exact GGN, damping 0.01": lambda: camber.Influence(
            whole, camber.GGN(whole), 0.01, tol=0.01
        ),
    }


def main(options=None):
    torch.manual_seed(0)
    (x, y), (x_test, y_test) = (fashion_mnist.load(split) for split in ("train", "test"))
    x, y, everything = x[:SAMPLES].flatten(1), y[:SAMPLES], torch.arange(SAMPLES)[None]
    queries = x_test[:QUERIES].flatten(1), y_test[:QUERIES]
    noisy = y.clone()
    noisy[:FLIPPED] = (y[:FLIPPED] + torch.randint(1, 10, (FLIPPED,))) % 10
    (model,), (misled,) = train(x, y, everything), train(x, noisy, everything)
    masks, values = retrained_losses(x, y, queries)

    def flipped_among_top(scores):
        return int((scores.topk(FLIPPED).indices < FLIPPED).sum())

    def rows(folder):
        on_noise = methods(misled, x, noisy, folder)
        for name, prepare in methods(model, x, y, folder).items():
            started, method = time.process_time(), prepare()
            is_peer = isinstance(method, Kronfluence)
            scores = method.scores(queries if is_peer else objective(model, *queries))
            seconds = time.process_time() - started
            has_own = hasattr(method, "self_scores") and "Exact" not in name  # It takes N solves.
            found = flipped_among_top(on_noise[name]().self_scores()) if has_own else "–"
            yield [name, f"{camber.lds(scores, masks, values):.2f}", found, f"{seconds:.1f}"]
        losses = camber.collect(objective(misled, x, noisy), camber.SampleLosses())
        yield ["The loss alone", "–", flipped_among_top(losses), "–"]

    header = ["Method", "LDS", f"Flipped labels in the top {FLIPPED}", "CPU seconds"]
    with tempfile.TemporaryDirectory() as root:
        print_table(header, rows(partial(tempfile.mkdtemp, dir=root)))


if __name__ == "__main__":
    main()
