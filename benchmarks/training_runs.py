"""What the training benchmarks share: the loop, the record of runs, the plot and the table."""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import fashion_mnist
import torch
from matplotlib.figure import Figure
from torch import nn

import camber

ROOT = Path(__file__).parents[1]
SEEDS = (0, 1, 2)
LOSS = nn.CrossEntropyLoss()

Builder = Callable[..., torch.optim.Optimizer]


def sgd(parameters, lr: float) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr, momentum=0.9)


def arguments(description: str, name: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", help="a folder of IDX files; default: Debian's")
    parser.add_argument(
        "--record",
        type=Path,
        default=ROOT / "benchmarks" / f"{name}.json",
        help="where runs are kept; those already in it are not repeated",
    )
    parser.add_argument("--figure", type=Path, default=ROOT / "docs" / "figures" / f"{name}.png")
    return parser.parse_args()


@dataclass
class Experiment:
    """Trains one model with several optimizers. A seed fixes the weights and the batches.

    Args:
        every: The steps between points of a curve.
        tested: The steps after which accuracy is measured, on the whole test set.
    """

    build_model: Callable[[], nn.Module]
    batch_size: int
    steps: int
    every: int
    tested: tuple[int, ...]
    folder: str | None
    record: Path

    def __post_init__(self) -> None:
        torch.set_num_threads(1)
        self.train_set = fashion_mnist.load("train", self.folder)
        self.test_set = fashion_mnist.load("test", self.folder)
        self.runs = json.loads(self.record.read_text()) if self.record.exists() else {}

    def run(self, label: str, build: Builder, seed: int, **options: float) -> dict:
        key = ", ".join([label, *(f"{k}={v}" for k, v in options.items()), f"seed={seed}"])
        if key not in self.runs:
            torch.manual_seed(seed)
            model = self.build_model()
            self.runs[key] = run = self._train(model, build(model.parameters(), **options), seed)
            lines = [f"{json.dumps(k)}: {json.dumps(v)}" for k, v in self.runs.items()]
            self.record.write_text("{\n" + ",\n".join(lines) + "\n}\n")
            print(key, run["loss"][-1], run["accuracy"], f"{run['seconds'][-1]} s", flush=True)
        return self.runs[key]

    def over_seeds(self, label: str, build: Builder, **options: float) -> list[dict]:
        return [self.run(label, build, seed, **options) for seed in SEEDS]

    def tuned(self, label: str, build: Builder, rates: tuple[float, ...]) -> dict[str, list[dict]]:
        """The runs at the rate whose run on the first seed ends at the least training loss."""
        best = min(rates, key=lambda lr: self.run(label, build, SEEDS[0], lr=lr)["loss"][-1])
        if best in (min(rates), max(rates)):
            print(f"The best rate of {label}, {best}, is at the edge of its grid.")
        return {f"{label}, lr {best}": self.over_seeds(label, build, lr=best)}

    def _batches(self, seed: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        (images, labels), generator = self.train_set, torch.Generator().manual_seed(seed)
        while True:
            for chosen in torch.randperm(len(labels), generator=generator).split(self.batch_size):
                yield images[chosen], labels[chosen]

    def _train(self, model: nn.Module, optimizer: torch.optim.Optimizer, seed: int) -> dict:
        run: dict = {"step": [], "seconds": [], "loss": [], "accuracy": []}
        seconds, losses = 0.0, []
        for step, batch in zip(range(1, self.steps + 1), self._batches(seed), strict=False):
            started = time.process_time()  # CPU time, which other processes disturb less
            losses.append(_step(model, optimizer, batch, seed))
            seconds += time.process_time() - started
            if (self.steps - step) % self.every == 0:
                run["step"].append(step)
                run["seconds"].append(round(seconds, 2))
                run["loss"].append(round(statistics.fmean(losses), 4))
                losses.clear()
            if step in self.tested:
                run["accuracy"].append(self._accuracy(model))
        return run

    @torch.no_grad()
    def _accuracy(self, model: nn.Module) -> float:
        images, labels = self.test_set
        guesses = torch.cat([model(part).argmax(1) for part in images.split(100)])
        return round(100 * (guesses == labels).double().mean().item(), 2)

    def report(self, results: dict[str, list[dict]], figure: Path) -> None:
        """Prints a table of the means and ranges over the seeds, and draws the curves."""
        columns = [f"Test accuracy, step {step}" for step in self.tested]
        print("| Optimizer |", " | ".join(columns), "| Last training loss | Seconds |")
        print("|---" * (len(columns) + 3) + "|")
        for label, runs in results.items():
            cells = [_spread(v, 1) for v in zip(*(r["accuracy"] for r in runs), strict=True)]
            cells.append(_spread([run["loss"][-1] for run in runs], 2))
            cells.append(f"{statistics.fmean(run['seconds'][-1] for run in runs):.1f}")
            print(f"| {label} |", " | ".join(cells), "|")
        _plot(results).savefig(figure, dpi=110)


def _step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: tuple, seed: int) -> float:
    if type(optimizer).__module__.startswith("camber"):
        return optimizer.step(camber.Objective(model, LOSS, batch, seed=seed)).item()
    optimizer.zero_grad()
    loss = LOSS(model(batch[0]), batch[1])
    loss.backward()
    optimizer.step()
    return loss.nan_to_num(nan=torch.inf).item()  # so that a rate that diverges ranks last


def _spread(values, digits: int) -> str:
    mean, low, high = (f"{f(values):.{digits}f}" for f in (statistics.fmean, min, max))
    return f"{mean} ({low}–{high})"


def _plot(results: dict[str, list[dict]]) -> Figure:
    figure = Figure(figsize=(10, 4), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    labels = {"step": "steps", "seconds": "CPU seconds, one thread"}
    for axes, (key, name) in zip(panels, labels.items(), strict=True):
        for label, runs in results.items():
            x = torch.tensor([run[key] for run in runs]).double().mean(0)
            losses = torch.tensor([run["loss"] for run in runs])
            (line,) = axes.plot(x, losses.mean(0), label=label)
            axes.fill_between(x, *losses.aminmax(dim=0), color=line.get_color(), alpha=0.15, lw=0)
        axes.set(xlabel=name, yscale="log")
        axes.grid(alpha=0.3, which="both")
    panels[0].set_ylabel("training loss (mean and range of three seeds)")
    panels[0].yaxis.set_major_formatter("{x:g}")
    panels[0].yaxis.set_minor_formatter("{x:g}")
    figure.legend(handles=panels[0].lines, loc="outside right upper", frameon=False)
    return figure
