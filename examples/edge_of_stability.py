"""Sharpness and gradient noise inside a training loop: the edge of stability.

Under full-batch gradient descent the largest Hessian eigenvalue rises to 2 / learning rate and
stays there (Cohen et al. 2021). The noise scale tr Cov(gₙ) / ‖ḡ‖² is the batch size at which a
mini-batch gradient has as much noise as signal (McCandlish et al. 2018).

    python -m examples.edge_of_stability [--small] [--data FOLDER] [--plot edge.png]
"""

import torch
import torch.nn.functional as F
from torch import nn

import camber
from examples import fashion
from examples.common import figure, parser


def half_squared_error(output, target):
    return 5 * F.mse_loss(output, target)  # half the sum over ten classes, averaged over samples


def train(x, y, rate, steps, every):
    """Gradient descent on an MLP. Returns one list for each thing that was tracked."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(x.shape[1], 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10)
    )
    optimizer = torch.optim.SGD(model.parameters(), rate)
    objective = camber.Objective(model, half_squared_error, (x, y))
    rows, top = [], None
    for step in range(steps + 1):
        optimizer.zero_grad()
        loss = half_squared_error(model(x), y)
        loss.backward()
        if step % every == 0:  # camber leaves .grad and the random generator as they are
            top = camber.eigh(camber.Hessian(objective), tol=1e-2, start=top, search=False)
            noise = sum(v.sum() for v in camber.collect(objective, camber.Variance()).values())
            signal = sum(p.grad.square().sum() for p in model.parameters())
            rows.append((step, loss.item(), top.values.item(), float(noise / signal), top.matvecs))
        optimizer.step()
    names = ("Step", "Loss", "Sharpness", "Noise scale", "Products")
    return dict(zip(names, torch.tensor(rows).T, strict=True))


def main(argv=None):
    arguments = parser(__doc__, plot=True, images=True).parse_args(argv)
    count, steps, every = (200, 400, 40) if arguments.small else (1000, 1500, 15)
    torch.manual_seed(0)
    images, labels = fashion.images("train", count, arguments.data)
    x, y = F.avg_pool2d(images, 2).flatten(1), F.one_hot(labels, 10).float()

    runs = {}
    for rate in (0.1,) if arguments.small else (0.08, 0.1, 0.125):
        runs[rate] = run = train(x, y, rate, steps, every)
        late = {name: values[len(values) // 2 :].median() for name, values in run.items()}
        print(
            f"2 / rate = {2 / rate:g}: sharpness {run['Sharpness'][0]:.1f} at first and "
            f"{late['Sharpness']:.1f} late, noise scale {late['Noise scale']:.1f} late, "
            f"{run['Products'][0]:.0f} products at first and {run['Products'][1:].mean():.1f} after"
        )

    if arguments.plot:
        with figure(arguments.plot, 3) as panels:
            for axes, name in zip(panels, ("Loss", "Sharpness", "Noise scale"), strict=True):
                for rate, run in runs.items():
                    (line,) = axes.plot(run["Step"], run[name], label=f"learning rate {rate}")
                    if name == "Sharpness":
                        axes.axhline(2 / rate, color=line.get_color(), linestyle=":")
                axes.set(xlabel="Step", ylabel=name)
            panels[0].legend()
            panels[2].set(yscale="log")
    return runs


if __name__ == "__main__":
    main()
