"""A closed form serves a loss only where it is that loss, and no term is too small to count."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import camber
from tests.reference import Net, Problem, assert_near, by_products, classification, cut, flat, mlp
from tests.versions import torchscript


def assert_curvature(problem, tolerance=1e-8):
    objective = problem.objective()
    assert_near(flat(camber.collect(objective, camber.Gradient())), problem.gradient())
    assert_near(by_products(camber.GGN(objective)), problem.ggn, tolerance)
    diagonal = flat(camber.collect(objective, camber.DiagGGN()))
    assert_near(diagonal, problem.ggn.diagonal(), tolerance)


@pytest.mark.parametrize("weight", [1e-6, 3, 1e6])
@pytest.mark.parametrize("quantity", [camber.DiagGGN(), camber.DiagHessian()], ids=repr)
def test_each_of_two_heads_keeps_its_curvature(weight, quantity):
    def loss(output, target):
        return F.cross_entropy(output[0], target[0]) + weight * F.mse_loss(output[1], target[1])

    model = Net(lambda s, x: (s.label(x), s.value(x)), label=nn.Linear(4, 200))
    model.value = nn.Linear(4, 1)
    x, target = torch.randn(6, 4), (torch.randint(200, (6,)), torch.randn(6, 1))
    found = camber.collect(camber.Objective(model, loss, (x, target)), quantity)
    p = model.label(x).softmax(1).detach()
    assert_near(found["label.weight"], (p * (1 - p)).T @ x**2 / 6, 1e-4)
    assert_near(found["value.weight"], 2 * weight * x.square().mean(0, keepdim=True), 1e-4)


def test_a_target_made_from_the_output_is_not_held_constant():
    problem = Problem(mlp(), lambda z, _: F.cross_entropy(z, z.softmax(1)), classification())
    assert_curvature(problem)


def test_a_target_that_the_model_computes_counts_as_an_output():
    def forward(model, batch):
        return model(batch[0]), model(batch[0].flip(1))

    problem = Problem(nn.Linear(4, 3).double(), nn.MSELoss(), classification(), forward)
    # The model is linear, so its GGN is its Hessian.
    assert_near(by_products(camber.GGN(problem.objective())), problem.hessian, 1e-6)


@pytest.mark.parametrize("function", [F.l1_loss, F.mse_loss, F.huber_loss])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_functional_loss_keeps_its_weight(function, reduction):
    def loss(output, target):
        return function(output, target[0], weight=target[1], reduction=reduction)

    x, y, weight = torch.randn(6, 4).double(), *torch.rand(2, 6, 3).double()
    assert_curvature(Problem(mlp(), loss, (x, (y, weight))))


@pytest.mark.parametrize("logit", [-20.0, -23.0, -26.0])
def test_binary_cross_entropy_at_a_tiny_probability(logit):
    model = nn.Sequential(nn.Linear(1, 2), nn.Softmax(1))
    nn.init.zeros_(model[0].weight)
    model[0].bias.data = torch.tensor([0.0, logit])
    batch = torch.zeros(2, 1), torch.ones(2)
    objective = camber.Objective(
        model, nn.BCELoss(), batch, forward=lambda m, b: (m(b[0])[:, 1], b[1])
    )
    # The slope of p is p(1 - p), the loss's curvature is 1 / p², and p is almost 0.
    found = camber.collect(objective, camber.DiagGGN())["0.bias"]
    assert float(found[1]) == pytest.approx(1, abs=1e-3)


def test_a_parameter_that_only_the_loss_reads():
    def loss(mean, y):
        return (0.5 * ((y - mean) / model.log_std.exp()) ** 2 + model.log_std).mean()

    model = Net(lambda s, x: s.mean(x), mean=nn.Linear(4, 1), log_std=torch.zeros(1)).double()
    problem = Problem(model, loss, (torch.randn(9, 4).double(), torch.randn(9, 1).double()))
    # The model is linear, so its GGN is its Hessian.
    assert_near(by_products(camber.GGN(problem.objective())), problem.hessian, 1e-6)
    for quantity in (camber.DiagGGN(), camber.KFLR(), camber.SqrtGGN()):
        with pytest.raises(camber.CamberError, match="loss"):
            camber.collect(problem.objective(), quantity)


def test_a_loss_that_differentiates_the_output_in_the_input():
    def forward(model, batch):
        x = batch[0].detach().requires_grad_()
        return model(x), x

    def residual(u, x):
        return (torch.autograd.grad(u.sum(), x, create_graph=True)[0] - x.cos()).square().mean()

    problem = Problem(mlp(outputs=1), residual, classification(), forward)
    assert_near(flat(camber.collect(problem.objective(), camber.Gradient())), problem.gradient())
    assert_near(camber.Hessian(problem.objective()).to_dense(), problem.hessian, 1e-6)


def test_a_logistic_loss_written_with_logaddexp_at_large_logits():
    model, x = nn.Linear(1, 1, bias=False), torch.tensor([[100.0], [-100.0], [0.5]])
    nn.init.ones_(model.weight)
    objective = camber.Objective(
        model, lambda f, y: torch.logaddexp(torch.zeros_like(f), -y * f).mean(), (x, x**0)
    )
    expected = (x**2 * x.sigmoid() * (-x).sigmoid()).mean()
    assert_near(camber.Hessian(objective).to_dense()[0, 0], expected, 1e-5)


@pytest.mark.parametrize("is_own", [False, True])
def test_a_hook_on_the_value_of_a_known_loss_counts(is_own):
    def loss(output, target):
        value = F.cross_entropy(output, target)
        value.register_hook(torch.neg)
        return value

    problem = Problem(mlp(), loss, classification())
    own = camber.Objective(
        problem.model, data=problem.batch, forward=lambda m, b: loss(m(b[0]), b[1])
    )
    found = camber.collect(own if is_own else problem.objective(), camber.Gradient())
    assert_near(flat(found), problem.gradient())


def tempered(output, target):
    output /= 2
    return F.cross_entropy(output, target)


def banning(output, target):
    output[:, 0] = -1e4
    return F.cross_entropy(output, target.clamp(min=1))


WRITING = {
    "a temperature": tempered,
    "a banned class": banning,
    "an activation": lambda z, y: F.cross_entropy(z.relu_(), y),
    "the target's shape": lambda z, y: -z.log_softmax(1).gather(1, y.unsqueeze_(1)).mean(),
    "the target's values": lambda z, y: F.cross_entropy(z, y.mul_(2).remainder_(3)),
}


@pytest.mark.parametrize("name", WRITING)
def test_a_loss_that_writes_to_its_arguments(name):
    model, batch = mlp(), classification()
    problem = Problem(model, lambda z, y: WRITING[name](z.clone(), y.clone()), batch)
    objective = camber.Objective(model, WRITING[name], cut(batch, 4, 3))
    assert_near(camber.collect(objective, camber.Loss()), problem.value(*problem.run()))
    assert_near(flat(camber.collect(objective, camber.Gradient())), problem.gradient())
    assert_near(flat(camber.collect(objective, camber.DiagGGN())), problem.ggn.diagonal())


@pytest.mark.parametrize("is_own", [False, True])
def test_logits_that_are_written_after_the_loss(is_own):
    def loss(output, target):
        value = F.cross_entropy(output, target)
        output /= 0.7
        return value

    problem = Problem(mlp(), loss, classification())
    own = camber.Objective(
        problem.model, data=problem.batch, forward=lambda m, b: {"loss": loss(m(b[0]), b[1])}
    )
    found = camber.Hessian(own if is_own else problem.objective()).to_dense()
    assert_near(found, problem.hessian, 1e-6)


PICKING = {
    "the first half": lambda z, y: F.cross_entropy(z[: len(z) // 2], y[: len(y) // 2]),
    "the first two": lambda z, y: F.cross_entropy(z[:2], y[:2]),
    "the next sample": lambda z, y: F.cross_entropy(z[:-1], y[1:]),
    "after a transposition": lambda z, y: F.cross_entropy(z.transpose(0, 1)[:, :2].T, y[:2]),
    "a mean of a list": lambda z, y: (
        sum(kept := [a[b] for a, b in zip(z, y, strict=True) if b]) / len(kept)
    ),
}


@pytest.mark.parametrize("name", PICKING)
def test_a_loss_that_picks_rows_keeps_its_batch_whole(name):
    batch = torch.randn(6, 4).double(), torch.tensor([0, 1, 2, 2, 1, 1])
    problem = Problem(mlp(), PICKING[name], batch)
    for micro_batch in (None, 3):
        found = camber.collect(problem.objective(micro_batch=micro_batch), camber.Gradient())
        assert_near(flat(found), problem.gradient())


def test_a_reduction_that_cannot_be_shown_is_asked_for():
    def terms(output, target):
        return F.cross_entropy(output, target, reduction="none") * weights

    weights = torch.rand(7).double()
    problem = Problem(
        mlp(), lambda z, y: terms(z, y).sum(), classification(), terms=terms, reduction="sum"
    )
    assert_curvature(problem)
    with pytest.raises(camber.CamberError, match="a mean or a sum"):
        camber.collect(problem.objective(), camber.SampleGradients())
    found = camber.collect(problem.objective(reduction="sum"), camber.SampleGradients())
    assert_near(flat(found, 1), problem.sample_gradients)


def test_a_masked_mean_whose_first_sample_has_the_average_count():
    def loss(output, mask):
        return (output.square() * mask).sum() / mask.sum()

    model, x = mlp(), torch.randn(3, 4).double()
    mask = torch.tensor([[1, 1, 0], [1, 0, 0], [1, 1, 1]]).double()
    with pytest.raises(camber.CamberError, match="masked mean"):
        camber.collect(camber.Objective(model, loss, (x, mask)), camber.SampleLosses())
    objective = camber.Objective(model, loss, (x, mask), weight=lambda batch: batch[1].sum())
    expected = 3 * (model(x).square() * mask).sum(1) / mask.sum()
    assert_near(camber.collect(objective, camber.SampleLosses()), expected)


def test_rounding_does_not_make_a_confident_cross_entropy_concave():
    def by_hand(z, y):
        return (z.logsumexp(1) - z.gather(1, y[:, None])[:, 0]).mean()

    model, batch = mlp().float(), (torch.randn(64, 4), torch.randint(3, (64,)))
    model[2].weight.data *= 60
    losses, vector = (by_hand, nn.CrossEntropyLoss()), torch.randn(43)
    factors = (camber.collect(camber.Objective(model, x, batch), camber.KFLR()) for x in losses)
    assert_near(*(factor @ vector for factor in factors), 1e-3)


@pytest.mark.slow
def test_batches_of_graphs_as_they_are():
    torchscript()  # PyTorch Geometric does not import without it.
    from torch_geometric import data, nn as graph_nn

    def run(self, batch):
        nodes = self.convolution(batch.x, batch.edge_index).tanh()
        return graph_nn.global_mean_pool(nodes, batch.batch)

    graphs = [
        data.Data(torch.randn(n, 4).double(), torch.randint(n, (2, 6)), y=torch.randint(3, (1,)))
        for n in (3, 6, 2, 5)
    ]
    model = Net(run, convolution=graph_nn.GCNConv(4, 3)).double()
    whole, *parts = map(data.Batch.from_data_list, (graphs, graphs[:1], graphs[1:]))
    losses = F.cross_entropy(model(whole), whole.y, reduction="none")
    expected = torch.stack([Problem(model, None, None).slope(loss) for loss in losses])
    for batches in (whole, parts):
        own = camber.Objective(model, data=batches, forward=lambda m, b: F.cross_entropy(m(b), b.y))
        for objective in (own, camber.Objective(model, nn.CrossEntropyLoss(), batches)):
            assert_near(flat(camber.collect(objective, camber.SampleGradients()), 1), expected)


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.mark.slow
def test_the_causal_loss_is_refused_where_labels_are_not_shifted(transformers):
    sizes = {"vocab_size": 17, "d_model": 8, "decoder_attention_heads": 2, "decoder_ffn_dim": 8}
    model = transformers.BartForCausalLM(transformers.BartConfig(decoder_layers=1, **sizes)).eval()
    tokens = torch.randint(3, 17, (2, 5))
    batch = {"input_ids": tokens, "labels": tokens}
    objective = camber.Objective(model, camber.CausalLMLoss(), batch)
    with pytest.raises(camber.CamberError, match="shift"):
        camber.collect(objective, camber.Loss())


@pytest.mark.slow
@pytest.mark.parametrize("classes", [3, 5])
def test_cross_entropy_on_a_token_classifier(transformers, classes):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=17, num_hidden_layers=1, num_labels=classes, **sizes
    )
    model, tokens = (
        transformers.BertForTokenClassification(config).eval(),
        torch.randint(17, (2, 5)),
    )
    batch = {"input_ids": tokens, "labels": tokens % classes}
    found = camber.collect(camber.Objective(model, nn.CrossEntropyLoss(), batch), camber.Loss())
    assert_near(found, model(**batch).loss.detach(), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["causal", "regression"])
def test_a_models_own_loss_serves_as_the_loss_written_out(transformers, task):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 17}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_labels=1, pad_token_id=0, **sizes)
    mask = torch.arange(6) < torch.tensor([6, 3, 5, 2])[:, None]
    tokens = torch.randint(1, 17, (4, 6)) * mask
    if task == "causal":
        model, loss = transformers.LlamaForCausalLM(config), camber.CausalLMLoss()
        labels = tokens.masked_fill(~mask, -100)
    else:
        model, loss = transformers.LlamaForSequenceClassification(config), nn.MSELoss()
        labels = torch.randn(4, 1)
    batch = {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}
    own = camber.Objective(model.eval(), data=cut(batch, 1, 3))
    written, vector = camber.Objective(model, loss, batch), torch.randn(own.layout.size)
    assert_near(camber.collect(own, camber.Loss()), model(**batch).loss.detach(), 1e-5)
    for quantity in (camber.SampleGradients(), camber.DiagGGN()):
        assert_near(*(flat(camber.collect(o, quantity)) for o in (own, written)), 1e-4)
    assert_near(*(camber.GGN(o) @ vector for o in (own, written)), 1e-4)
    assert_near(*(camber.collect(o, camber.KFLR()) @ vector for o in (own, written)), 1e-4)


@pytest.mark.parametrize("function", [F.mse_loss, F.cross_entropy])
def test_a_squeezed_last_batch_of_one_keeps_its_weight(function):
    model, (x, y) = mlp(), classification()
    y = torch.randn(7, 3).double() if function is F.mse_loss else y
    options = {} if function is F.mse_loss else {"weight": torch.tensor([1.0, 2, 5]).double()}

    def loss(output, target):
        return function(
            output.squeeze(), target if target.ndim > 1 else target.squeeze(), **options
        )

    found = camber.collect(camber.Objective(model, loss, cut((x, y), 3, 3, 1)), camber.Gradient())
    assert_near(flat(found), Problem(model, loss, (x, y)).gradient())


@pytest.mark.parametrize("order", [1, -1])
def test_a_known_mean_is_not_added_to_a_mean_over_samples(order):
    def own_loss(s, batch):
        x, y = batch
        logits = s.inner(x).flatten(0, 1)
        return F.cross_entropy(logits, y.flatten()) if (y >= 0).any() else logits.sum() * 0

    model, x = Net(own_loss, inner=mlp()), torch.randn(6, 2, 4).double()
    y = torch.randint(3, (6, 2)).index_fill(0, torch.arange(3), -100)
    data, options = cut((x, y), 3, 3)[::order], {"forward": lambda model, batch: model(batch)}
    with pytest.raises(camber.CamberError, match="known mean"):
        camber.collect(
            camber.Objective(model, None, data, reduction="mean", **options), camber.Loss()
        )
    counted = camber.Objective(
        model, None, data, weight=lambda batch: (batch[1] >= 0).sum(), **options
    )
    assert_near(camber.collect(counted, camber.Loss()), model((x, y)))
