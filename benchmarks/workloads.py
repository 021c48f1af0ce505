"""Four float32 workloads on random data, written plainly enough for every peer to run them."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F

import camber


class FlatCrossEntropy(nn.CrossEntropyLoss):
    """Classes on the last axis, whatever comes before it."""

    def forward(self, logits, target):
        return super().forward(logits.flatten(0, -2), target.flatten())


@dataclass
class Workload:
    name: str
    model: nn.Module
    x: torch.Tensor
    y: torch.Tensor

    @property
    def parameters(self):
        return list(self.model.parameters())

    def loss(self):
        return FlatCrossEntropy() if self.y.ndim > 1 else nn.CrossEntropyLoss()

    def gradient(self):
        return torch.autograd.grad(self.loss()(self.model(self.x), self.y), self.parameters)

    def objective(self, copies=1, **options):
        return camber.Objective(self.model, self.loss(), [(self.x, self.y)] * copies, **options)


def perceptron(*widths):
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return layers[:-1]


def mlp():
    return nn.Sequential(*perceptron(784, 1024, 512, 10)), (256, 784)


def cnn():
    """3C3D (Schneider, Balles and Hennig 2019)."""
    layers = []
    for convolution in (
        nn.Conv2d(3, 64, 5),
        nn.Conv2d(64, 96, 3),
        nn.Conv2d(96, 128, 3, padding=1),
    ):
        layers += [convolution, nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    return nn.Sequential(*layers, nn.Flatten(), *perceptron(1152, 512, 256, 10)), (128, 3, 32, 32)


class BasicBlock(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.norm1, self.norm2 = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)
        self.relu1, self.relu2 = nn.ReLU(), nn.ReLU()
        self.shortcut = (
            nn.Identity() if stride == 1 else nn.Conv2d(inputs, outputs, 1, stride, bias=False)
        )

    def forward(self, x):
        hidden = self.relu1(self.norm1(self.conv1(x)))
        return self.relu2(self.norm2(self.conv2(hidden)) + self.shortcut(x))


def resnet():
    """ResNet-20 (He et al. 2016), in evaluation mode."""
    layers, inputs = [nn.Conv2d(3, 16, 3, padding=1)], 16
    for outputs in (16, 16, 16, 32, 32, 32, 64, 64, 64):
        layers.append(BasicBlock(inputs, outputs))
        inputs = outputs
    return nn.Sequential(*layers, nn.AvgPool2d(8), nn.Flatten(), nn.Linear(64, 10)), (64, 3, 32, 32)


class Decoder(nn.Module):
    """Attention is written out, as no peer can differentiate the fused kernel twice."""

    def __init__(self, width=256, heads=4):
        super().__init__()
        self.heads = heads
        self.before_attention, self.before_mlp = nn.LayerNorm(width), nn.LayerNorm(width)
        self.packed, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        parts = self.packed(self.before_attention(x)).chunk(3, -1)
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        future = x.new_full((x.shape[1], x.shape[1]), -torch.inf).triu(1)
        weights = F.softmax(query @ key.mT * query.shape[-1] ** -0.5 + future, -1)
        x = x + self.mix((weights @ value).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.before_mlp(x))))


def gpt():
    blocks = [Decoder() for _ in range(4)]
    return nn.Sequential(
        nn.Embedding(4096, 256), *blocks, nn.LayerNorm(256), nn.Linear(256, 4096)
    ), (16, 64)


BUILDERS = {build.__name__: build for build in (mlp, cnn, resnet, gpt)}


def load(name, device="cpu", scale=1):
    torch.manual_seed(0)
    model, (samples, *rest) = BUILDERS[name]()
    shape = (scale * samples, *rest)
    if name == "gpt":
        x, y = torch.randint(4096, (2, *shape)).unbind()
    else:
        x, y = torch.randn(shape), torch.randint(10, shape[:1])
    return Workload(name, model.eval().to(device), x.to(device), y.to(device))
