"""A physics-informed network for a 2-D Poisson problem: `GaussNewton` against L-BFGS.

It solves −Δu = 2π² sin(πx) sin(πy) on the unit square, with u = 0 on the boundary. The loss has two
terms with data of their own, which is a sum of objectives. Both optimizers get the same CPU time,
or with `--small` a few steps.

    python -m examples.pinn [--small] [--seeds 3] [--seconds 5]
"""

import math
import time

import torch
from torch import nn

import camber
from examples.common import parser


def solution(points):
    return (math.pi * points).sin().prod(1, keepdim=True)


def equation(model, points):
    """−Δu and the right-hand side, as the output and the target."""
    points = points.detach().requires_grad_()
    (slopes,) = torch.autograd.grad(model(points).sum(), points, create_graph=True)
    bends = [
        torch.autograd.grad(slopes[:, i].sum(), points, create_graph=True)[0][:, i] for i in (0, 1)
    ]
    return -sum(bends)[:, None], 2 * math.pi**2 * solution(points.detach())


def problem(seed, width=32, inside=400, around=100):
    """The model, the points inside, and those on the boundary with their values."""
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(2, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)
    )
    edge = torch.rand(around, 2)
    edge[torch.arange(around), torch.arange(around) % 2] = torch.arange(around) // 2 % 2.0
    return model, torch.rand(inside, 2), (edge, torch.zeros(around, 1))


def gauss_newton(model, inside, edge):
    interior = camber.Objective(model, nn.MSELoss(), inside, forward=equation)
    boundary = camber.Objective(model, nn.MSELoss(), edge)
    optimizer = camber.optim.GaussNewton(model.parameters())
    return lambda: optimizer.step(interior + boundary)


def lbfgs(model, inside, edge):
    optimizer = torch.optim.LBFGS(
        model.parameters(), line_search_fn="strong_wolfe", tolerance_grad=0, tolerance_change=0
    )

    def closure():
        optimizer.zero_grad()
        loss = nn.MSELoss()(*equation(model, inside)) + nn.MSELoss()(model(edge[0]), edge[1])
        loss.backward()
        return loss

    return lambda: optimizer.step(closure)


@torch.no_grad()
def relative_error(model):
    grid = torch.cartesian_prod(*[torch.linspace(0, 1, 50)] * 2)
    return float((model(grid) - solution(grid)).norm() / solution(grid).norm())


def main(argv=None):
    options = parser(__doc__)
    options.add_argument("--seeds", type=int, default=3)
    options.add_argument("--seconds", type=float, default=5, help="CPU time for each run")
    arguments = options.parse_args(argv)
    errors = {}
    for seed in range(1 if arguments.small else arguments.seeds):
        for method, few in ((gauss_newton, 40), (lbfgs, 8)):
            model, *data = problem(seed, *((12, 80, 40) if arguments.small else ()))
            step, steps = method(model, *data), 0
            step()  # The first one pays for imports.
            deadline = time.process_time() + arguments.seconds
            while steps < few if arguments.small else time.process_time() < deadline:
                step()
                steps += 1
            errors[method.__name__, seed] = error = relative_error(model)
            print(f"seed {seed}, {method.__name__}: relative error {error:.1e} in {steps} steps")
    return errors


if __name__ == "__main__":
    main()
