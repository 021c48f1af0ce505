"""The same networks in PyTorch and in JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import camber
import camber.jax as cj
from tests.jax_front.problems import batches, cross_entropy


def linear(p, name, x):
    return x @ p[f"{name}.weight"].T + p[f"{name}.bias"]


def layer_norm(p, name, x):
    x = (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)
    return x * p[f"{name}.weight"] + p[f"{name}.bias"]


def mlp():
    model = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 3))
    return model, lambda p, x: linear(p, "2", jnp.tanh(linear(p, "0", x))), torch.randn(7, 4)


def cnn():
    def apply(p, x):
        x = jax.lax.conv(x, p["0.weight"], (2, 1), "VALID") + p["0.bias"][:, None, None]
        return linear(p, "4", layer_norm(p, "3", jnp.tanh(x).reshape(len(x), -1)))

    layers = nn.Conv2d(2, 2, 2, (2, 1)), nn.Tanh(), nn.Flatten(), nn.LayerNorm(4), nn.Linear(4, 3)
    return nn.Sequential(*layers), apply, torch.randn(7, 2, 4, 2)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(5, 4), nn.LayerNorm(4)
        self.qkv, self.out = nn.Linear(4, 12, bias=False), nn.Linear(4, 4)

    def forward(self, batch):
        x, attention_mask = self.table(batch["input_ids"]), batch["attention_mask"]
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        scores = (q @ k.mT).masked_fill(attention_mask[:, None] == 0, -1e9)
        return F.linear(x + self.out(scores.softmax(-1) @ v), self.table.weight).mT


def attend(p, batch):
    x = p["table.weight"][batch["input_ids"]]
    q, k, v = jnp.split(layer_norm(p, "norm", x) @ p["qkv.weight"].T, 3, -1)
    scores = jnp.where(batch["attention_mask"][:, None] == 0, -1e9, q @ k.mT)
    return (x + linear(p, "out", jax.nn.softmax(scores) @ v)) @ p["table.weight"].T


def twins(name):
    """The same objective in both frameworks. The batches differ, which must not matter."""
    torch.manual_seed(0)
    options = {}
    if name == "transformer":
        model, apply = Transformer(), attend
        mask = torch.arange(3) < torch.tensor([3, 1, 2, 3, 2, 2, 3])[:, None]
        x = {"input_ids": torch.randint(5, (7, 3)), "attention_mask": mask.long()}
        y = torch.randint(5, (7, 3)).masked_fill(~mask, -100)
        data = [({k: v[s] for k, v in x.items()}, y[s]) for s in (slice(4), slice(4, 7))]
        options["weight"] = lambda y: (y >= 0).sum(1)

        def loss(logits, y):
            return (cross_entropy(logits, jnp.maximum(y, 0)) * (y >= 0)).sum(1)
    else:
        model, apply, x = {"mlp": mlp, "cnn": cnn}[name]()
        x, y, loss = x.double(), torch.randint(3, (7,)), cross_entropy
        data = batches(x, y, 3)
    params = {name: p.detach().numpy() for name, p in model.double().named_parameters()}
    in_jax = cj.Objective(apply, loss, params, jax.tree.map(np.asarray, (x, y)), **options)
    return camber.Objective(model, nn.CrossEntropyLoss(), data), in_jax
