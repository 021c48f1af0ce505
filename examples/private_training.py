"""DP-SGD (Abadi et al. 2016) with Opacus's sampler and accountant, and the model as it is.

camber gives the sum of the clipped gradients, which is zero for a batch that came out empty. The
noise here is PyTorch's ordinary kind; a real release needs a secure source of it.

    python -m examples.private_training [--small] [--data FOLDER]
"""

import torch
from opacus.accountants import RDPAccountant
from opacus.utils.uniform_sampler import UniformWithReplacementSampler
from torch import nn

import camber
from examples import fashion
from examples.common import parser

MAX_NORM, NOISE, DELTA = 1.0, 1.0, 1e-5


def train(model, x, y, batch_size, steps):
    """Returns the ε that was spent."""
    rate, accountant = batch_size / len(x), RDPAccountant()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    loss = nn.CrossEntropyLoss(reduction="sum")  # A mean would tie each sample to the others.
    for chosen in UniformWithReplacementSampler(num_samples=len(x), sample_rate=rate, steps=steps):
        objective = camber.Objective(model, loss, (x[chosen], y[chosen]))
        clipped = camber.collect(objective, camber.ClippedGradient(MAX_NORM))
        for name, parameter in model.named_parameters():
            noise = NOISE * MAX_NORM * torch.randn_like(parameter)
            parameter.grad = (clipped[name] + noise) / batch_size  # The expected size is public.
        optimizer.step()
        accountant.step(noise_multiplier=NOISE, sample_rate=rate)
    return accountant.get_epsilon(DELTA)


def main(argv=None):
    arguments = parser(__doc__, images=True).parse_args(argv)
    count, steps = (4000, 60) if arguments.small else (60000, 1000)
    torch.manual_seed(0)
    x, y = fashion.images("train", count, arguments.data)
    test_x, test_y = fashion.images("test", count // 6, arguments.data)
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 32), nn.Tanh(), nn.Linear(32, 10))
    epsilon = train(model, x, y, 128 if arguments.small else 256, steps)
    accuracy = (model(test_x).argmax(1) == test_y).float().mean().item()
    print(f"Test accuracy {accuracy:.1%} at ε = {epsilon:.2f}, δ = {DELTA:g}")
    return {"accuracy": accuracy, "epsilon": epsilon}


if __name__ == "__main__":
    main()
