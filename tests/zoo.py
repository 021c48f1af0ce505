"""Small problems that cover the ways in which models use their parameters. N is 5 throughout."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, rnn
from torch.utils.checkpoint import checkpoint

from tests.reference import Net, Problem, mlp

N = 5
PROBLEMS = {}
GENERAL_PATH = {"bilinear_layer", "write_into_a_view", "custom_function", "spectral_filter"}


def problem(build):
    PROBLEMS[build.__name__] = build
    return build


def make(name):
    torch.manual_seed(1)
    found = PROBLEMS[name]()
    found.model.double().eval()
    with torch.no_grad():
        for parameter in found.model.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
    return found


def real(*shape):
    return torch.randn(N, *shape, dtype=torch.float64)


def ids(count, *shape):
    return torch.randint(count, (N, *shape))


def classifier(model, x):
    return Problem(model, nn.CrossEntropyLoss(), (x, ids(3)))


def headed(*layers, width):
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(width, 3))


@problem
def piecewise_linear_cnn():
    layers = (
        nn.Conv2d(2, 4, (3, 2), (2, 1), (1, 0)),
        nn.ReLU(True),
        nn.MaxPool2d(2),
        nn.Conv2d(4, 2, 1),
    )
    return classifier(headed(*layers, width=8), real(2, 7, 5))


@problem
def grouped_dilated_3d():
    first = nn.Conv3d(2, 4, 2, groups=2, dilation=(1, 2, 1), padding=1, padding_mode="reflect")
    return classifier(headed(first, nn.Tanh(), nn.AdaptiveAvgPool3d(1), width=4), real(2, 2, 3, 2))


@problem
def transposed_convolutions():
    first = nn.ConvTranspose1d(4, 2, 3, stride=3, padding=3, output_padding=2, groups=2, dilation=2)
    return classifier(headed(first, nn.Tanh(), nn.ConvTranspose1d(2, 1, 2), width=8), real(4, 3))


@problem
def frames_folded_into_the_batch():
    def run(self, x):
        frames = self.conv(x.transpose(0, 1).flatten(0, 1)).tanh()
        return self.head(frames.view(3, len(x), -1).sum(0))

    return classifier(Net(run, conv=nn.Conv1d(2, 2, 2), head=nn.Linear(4, 3)), real(3, 2, 3))


@problem
def norm_layers():
    norms = nn.GroupNorm(2, 4), nn.BatchNorm1d(4), nn.InstanceNorm1d(4, affine=True), nn.PReLU(4)
    return classifier(
        headed(nn.Conv1d(2, 4, 1), *norms, nn.RMSNorm(5), nn.LayerNorm((4, 5)), width=20),
        real(2, 5),
    )


@problem
def layer_norm_with_only_a_bias():
    def run(self, x):
        return self.head(F.layer_norm(self.first(x), (4,), None, self.bias).tanh())

    return classifier(
        Net(run, first=nn.Linear(4, 4), bias=torch.zeros(4), head=nn.Linear(4, 3)), real(4)
    )


@problem
def tied_table_and_positions():
    def run(self, x):
        hidden = self.table(x) + self.positions(torch.arange(N))
        return self.mix(hidden.cumsum(1)).tanh() @ self.table.weight.T

    model = Net(run, table=nn.Embedding(6, 3), positions=nn.Embedding(N, 3), mix=nn.Linear(3, 3))
    target = ids(6, N)
    target[1], target[3, 2:] = -100, -100

    def forward(model, batch):
        return model(batch[0]).flatten(0, 1), batch[1].flatten()

    return Problem(model, nn.CrossEntropyLoss(), (ids(6, N), target), forward)


@problem
def cross_attention_with_learned_queries():
    def run(self, x):
        queries = self.project(self.queries).expand(len(x), -1, -1)
        return self.head(self.attention(queries, x, x, need_weights=False)[0].flatten(1))

    attention = nn.MultiheadAttention(4, 2, batch_first=True, add_bias_kv=True)
    parts = {"queries": torch.randn(1, 2, 2), "project": nn.Linear(2, 4), "head": nn.Linear(8, 3)}
    return classifier(Net(run, attention=attention, **parts), real(3, 4))


@problem
def packed_gru():
    def run(self, x):
        lengths = 1 + (x[:, 0, 0].abs() * 10).long().cpu() % 4
        packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return self.head(self.gru(packed)[1][-1])

    return classifier(Net(run, gru=nn.GRU(2, 2), head=nn.Linear(2, 3)), real(4, 2))


@problem
def lstm():
    def run(self, x):
        return self.lstm(x)[0].sum(1)

    return classifier(Net(run, lstm=nn.LSTM(1, 3, batch_first=True)), real(3, 1))


@problem
def encoded_prompt():
    def run(self, x):
        return x @ self.encoder(self.prompt).T

    return classifier(Net(run, encoder=nn.GRUCell(1, 2), prompt=torch.randn(3, 1)), real(2))


@problem
def routed_experts():
    def run(self, x):
        tokens = x.flatten(0, 1)
        gate, choice = self.gate(tokens).softmax(1).max(1)
        output = torch.zeros_like(tokens)
        for index, expert in enumerate(self.experts):
            rows = (choice == index).nonzero()[:, 0]
            output = output.index_add(0, rows, expert(tokens[rows]) * gate[rows, None])
        return output.view_as(x).tanh().sum(1)

    experts = nn.ModuleList(nn.Linear(3, 3) for _ in range(4))
    return classifier(Net(run, gate=nn.Linear(3, 4), experts=experts), real(2, 3))


@problem
def siamese_halves():
    def run(self, x):
        left, right = self.body(torch.cat([x[:, 0], x[:, 1]])).chunk(2)
        return left * right

    return classifier(Net(run, body=mlp()), real(2, 4))


@problem
def merged_low_rank_adapter():
    def run(self, x):
        return self.head(
            F.linear(x, self.base + self.up @ self.down).tanh() / self.temperature.exp()
        )

    parts = {"base": torch.randn(4, 4), "up": torch.randn(4, 2), "down": torch.randn(2, 4)}
    return classifier(Net(run, temperature=torch.zeros(()), head=nn.Linear(4, 3), **parts), real(4))


@problem
def normalised_weights():
    model = headed(parametrizations.weight_norm(nn.Conv1d(2, 3, 2)), nn.Tanh(), width=6)
    parametrizations.spectral_norm(model[-1])
    return classifier(model, real(2, 3))


@problem
def weights_on_the_left_and_stacked():
    def run(self, x):
        hidden = torch.einsum("ngi,gio->ngo", x, self.stacked).tanh().flatten(1)
        return (self.left @ hidden.T).T * (hidden @ self.vector)[:, None] - self.left[:, 0]

    model = Net(run, stacked=torch.randn(2, 3, 2), left=torch.randn(3, 4), vector=torch.randn(4))
    return classifier(model, real(2, 3))


@problem
def bags_and_indexed_tables():
    def run(self, x):
        offsets = torch.arange(len(x)) * 3
        bags = self.sums(x.flatten(), offsets) + self.largest(x) + self.padded(x).sum(1)
        return (bags * self.table[x[:, 0]]).tanh() + self.offsets[x[:, 1], None].sin() * bags

    bags = {
        "sums": nn.EmbeddingBag(6, 3, mode="sum", sparse=True),
        "largest": nn.EmbeddingBag(6, 3, mode="max"),
    }
    parts = {"padded": nn.Embedding(6, 3), "table": torch.randn(6, 3), "offsets": torch.randn(6)}
    return classifier(Net(run, **bags, **parts), ids(6, 3))


@problem
def distances_to_prototypes():
    def run(self, x):
        return -torch.cdist(self.body(x), self.prototypes)

    found = classifier(Net(run, body=mlp(), prototypes=torch.randn(3, 3)), real(4))
    found.model.prototypes.requires_grad_(False)
    return found


@problem
def distances_between_parameters():
    def run(self, x):  # `torch.vmap` gets the backward of these distances wrong
        return x @ torch.cdist(self.anchors, self.prototypes)

    return classifier(Net(run, anchors=torch.randn(4, 2), prototypes=torch.randn(3, 2)), real(4))


@problem
def bilinear_layer():
    return classifier(
        Net(lambda self, x: self.form(x, x.cos()).tanh(), form=nn.Bilinear(2, 2, 3)), real(2)
    )


@problem
def write_into_a_view():
    def run(self, x):
        hidden = self.first(x)
        hidden[:, :2] *= self.scale
        return hidden.tanh()

    return classifier(Net(run, first=nn.Linear(4, 3), scale=torch.ones(2)), real(4))


class ScaledSine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        return (x * scale).sin()

    @staticmethod
    def backward(ctx, cotangent):
        x, scale = ctx.saved_tensors
        inner = cotangent * (x * scale).cos()
        return inner * scale, (inner * x).sum(0)


@problem
def custom_function():
    model = Net(
        lambda self, x: ScaledSine.apply(self.first(x), self.scale),
        first=nn.Linear(4, 3),
        scale=torch.ones(3),
    )
    return classifier(model, real(4))


@problem
def spectral_filter():
    def run(self, x):
        spectrum = torch.fft.rfft(self.first(x)) * torch.view_as_complex(self.filter)
        return (spectrum * self.gain).abs()

    return classifier(
        Net(run, first=nn.Linear(4, 4), filter=torch.randn(3, 2), gain=torch.ones(3)), real(4)
    )


@problem
def derivative_inside_forward():
    def run(self, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(self.body(x).sum(), x, create_graph=True)[0]

    body = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1, bias=False))
    return classifier(Net(run, body=body), real(3))


@problem
def likelihood_reduced_by_hand():
    def terms(output, target):
        return F.nll_loss(output, target, reduction="none")

    return Problem(
        mlp(),
        lambda o, t: terms(o, t).mean(),
        (real(4), ids(3)),
        terms=terms,
        link=nn.LogSoftmax(1),
    )


@problem
def scaled_binary_cross_entropy():
    def terms(output, target):
        return F.binary_cross_entropy(output, target, reduction="none")

    batch = real(4), real(3).sigmoid()
    return Problem(
        mlp(), lambda o, t: 2 * F.binary_cross_entropy(o, t), batch, terms=terms, link=nn.Sigmoid()
    )


@problem
def targets_converted_inside_the_loss():
    def terms(output, target):
        return F.cross_entropy(output, target.argmax(1), reduction="none")

    return Problem(
        mlp(), lambda o, t: F.cross_entropy(o, t.argmax(1)), (real(4), real(3)), terms=terms
    )


@problem
def checkpointed():
    return classifier(
        Net(lambda self, x: checkpoint(self.body, x, use_reentrant=False), body=mlp()), real(4)
    )


@problem
def soft_smoothed_weighted_targets():
    loss = nn.CrossEntropyLoss(torch.tensor([0.5, 1, 2.0]).double(), label_smoothing=0.2)
    return Problem(nn.Conv1d(2, 3, 2), loss, (real(2, 3), real(3, 2).softmax(1)))


@problem
def summed_squared_error():
    return Problem(mlp(nn.Softplus), nn.MSELoss(reduction="sum"), (real(4), real(3)))


@problem
def sigmoid_and_binary_cross_entropy():
    loss = nn.BCELoss(torch.tensor([0.5, 1, 2.0]).double())
    return Problem(mlp(nn.ReLU), loss, (real(4), real(3).sigmoid()), link=nn.Sigmoid())


@problem
def binary_cross_entropy_without_a_sigmoid():
    model = Net(lambda self, x: 0.5 + 0.4 * self.body(x).sin(), body=mlp())
    return Problem(model, nn.BCELoss(), (real(4), real(3).sigmoid()))


@problem
def log_softmax_and_weighted_likelihood():
    loss = nn.NLLLoss(torch.tensor([0.5, 1, 2.0]).double())
    return Problem(mlp(), loss, (real(4), torch.tensor([0, 2, -100, 1, 1])), link=nn.LogSoftmax(1))


@problem
def loss_that_is_not_convex():
    def terms(output, target):
        return (output - target).square().sum(1).log1p()

    return Problem(mlp(nn.ReLU), lambda o, t: terms(o, t).mean(), (real(4), real(3)), terms=terms)


def _tokens(loss, terms):
    target = ids(3, 4)
    target[0, 1:], target[3, 3] = -100, -100
    return Problem(mlp(), loss, (real(4, 4), target), terms=terms)


def _token_terms(output, target):
    return F.cross_entropy(output.mT, target, reduction="none")


@problem
def sequence_first_inside_the_loss():
    return _tokens(
        lambda o, t: F.cross_entropy(o.transpose(0, 1).reshape(-1, 3), t.T.flatten()), _token_terms
    )


@problem
def tokens_selected_inside_the_loss():
    return _tokens(lambda o, t: F.cross_entropy(o[t >= 0], t[t >= 0]), _token_terms)


@problem
def scaled_known_loss_with_a_temperature():
    return _tokens(
        lambda o, t: 4 * F.cross_entropy(o.mT / 2, t), lambda o, t: _token_terms(o / 2, t)
    )


@problem
def masked_mean_with_its_weight():
    found = _tokens(lambda o, t: _token_terms(o, t).sum() / (t >= 0).sum(), _token_terms)
    found.options = {"weight": lambda batch: (batch[1] >= 0).sum()}
    return found


@problem
def huber_loss():
    return Problem(mlp(), nn.HuberLoss(), (real(4), real(3)))
