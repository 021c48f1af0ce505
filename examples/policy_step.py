"""Natural policy gradient (Kakade 2001) for a Gaussian policy, on a task of one step.

The gradient is that of the surrogate loss, and the curvature is the policy's Fisher information.

    python -m examples.policy_step [--small]
"""

import torch
from torch import nn
from torch.distributions import Normal, kl_divergence

import camber
from examples.common import parser


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2))
        self.log_scale = nn.Parameter(torch.zeros(2))

    def forward(self, states):
        return Normal(self.mean(states), self.log_scale.exp())


def surrogate(distribution, target):
    actions, advantages = target
    return -(distribution.log_prob(actions).sum(1) * advantages).mean()


def main(argv=None):
    steps = 10 if parser(__doc__).parse_args(argv).small else 40
    torch.manual_seed(0)
    policy, rows = Policy(), []
    optimizer = camber.optim.NewtonCG(policy.parameters(), lr=0.3, damping=0.05, max_iter=10)
    for step in range(steps):
        with torch.no_grad():
            before = policy(states := torch.randn(512, 4))
            actions = before.sample()
            rewards = -(actions - states[:, :2] + states[:, 2:]).square().sum(1)
            advantages = (rewards - rewards.mean()) / rewards.std()
        optimizer.step(
            camber.Objective(policy, surrogate, (states, (actions, advantages))),
            curvature=camber.Objective(policy, camber.FisherLoss(), states),
        )
        moved = kl_divergence(before, policy(states)).sum(1).mean().item()
        rows.append((rewards.mean().item(), moved))
        print(f"step {step}: mean reward {rows[-1][0]:.3f}, KL to the last policy {moved:.3f}")
    return rows


if __name__ == "__main__":
    main()
