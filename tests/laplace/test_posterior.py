"""The posterior against dense formulas, on models and losses of every kind."""

import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch import distributions as D, nn
from torch.nn import functional as F

import camber
from tests import zoo
from tests.laplace.dense import CURVATURES, Dense, approximation, jacobian, moderated
from tests.reference import Net, Problem, assert_near, classification, cut, flat, mlp

every_curvature = pytest.mark.parametrize("curvature", CURVATURES.values(), ids=list(CURVATURES))
MODELS = """piecewise_linear_cnn grouped_dilated_3d norm_layers packed_gru lstm routed_experts
cross_attention_with_learned_queries merged_low_rank_adapter normalised_weights bilinear_layer
bags_and_indexed_tables tied_table_and_positions tokens_selected_inside_the_loss
sequence_first_inside_the_loss""".split()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_zoo(name):
    problem = zoo.make(name)
    objective, (output, target) = problem.objective(2, 3), problem.run()
    terms, rows = int((target >= 0).sum()), problem.jacobian.unflatten(0, (5, -1))
    loss = float(problem.value(output, target).detach()) * terms
    for curvature in CURVATURES.values():
        posterior = camber.Laplace(objective, curvature, 0.5, temperature=2)
        ggn = approximation(curvature, objective, problem.ggn * terms, terms)
        dense = Dense(problem.model, ggn, loss, 0.5, temperature=2)
        assert_near(posterior.log_evidence(), dense.evidence, 1e-7)
        assert_near(posterior.predict(objective, True).covariance, dense.covariance(rows), 1e-6)
        found = posterior.predict(problem.batch[0])
        assert_near(found.variance.view(5, -1), dense.variance(rows), 1e-6)
        expected = moderated(output, dense.variance(rows)).softmax(-1)
        assert_near(found.probabilities.view_as(output), expected, 1e-6)


def wide():
    return nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 20)).double()


@pytest.mark.slow
@settings(max_examples=15)
@given(
    st.sampled_from(list(CURVATURES.values())),
    st.sampled_from(["mean", "sum"]),
    st.sampled_from([{}, {"micro_batch": 2}, {"memory": 6e4}]),
    st.floats(0.1, 3),
    st.booleans(),
)
def test_regression_with_any_reduction_noise_prior_and_memory(
    curvature, reduction, options, noise, is_split
):
    model, x, y = wide(), torch.randn(7, 6).double(), torch.randn(7, 20).double()
    rows, prior = jacobian(model, x), 0.3
    if is_split:
        prior = {"0.weight": 0.5, "0.bias": 0.5, "2.weight": 4.0, "2.bias": 4.0}
    objective = camber.Objective(model, nn.MSELoss(reduction=reduction), cut((x, y), 4, 3))
    factor = y.numel() / 2 if reduction == "mean" else 1 / 2
    ggn = approximation(curvature, objective, rows.flatten(0, 1).T @ rows.flatten(0, 1), factor)
    loss = float((model(x).detach() - y).square().sum() / 2)
    dense = Dense(model, ggn, loss, prior, noise, 1.5, y.numel())
    posterior = camber.Laplace(objective, curvature, prior, noise, 1.5)
    assert_near(posterior.log_evidence(), dense.evidence, 1e-7)
    inputs = camber.Objective(model, data=x, **options)
    assert_near(posterior.predict(inputs).variance, dense.variance(rows), 1e-6)
    assert_near(posterior.predict(inputs, True).covariance, dense.covariance(rows), 1e-6)


@every_curvature
def test_the_evidence_is_differentiable_and_draws_have_the_covariance(curvature):
    model, x, y = mlp(), torch.randn(7, 4).double(), torch.randn(7, 3).double()
    objective, rows = camber.Objective(model, nn.MSELoss(), (x, y)), jacobian(model, x)
    leaves = [torch.tensor(v, dtype=torch.float64, requires_grad=True) for v in (2.0, 2.0, 0.6)]
    prior = {name: leaves[name[0] == "2"] for name in objective.layout.shapes}
    ggn = approximation(curvature, objective, rows.flatten(0, 1).T @ rows.flatten(0, 1), 21 / 2)
    dense = Dense(
        model, ggn, float((model(x).detach() - y).square().sum() / 2), prior, leaves[2], terms=21
    )
    posterior = camber.Laplace(objective, curvature, prior, leaves[2])
    slopes = (torch.autograd.grad(x, leaves) for x in (posterior.log_evidence(), dense.evidence))
    assert_near(*map(torch.stack, slopes), 1e-6)
    shifts = flat(posterior.sample(20_000, seed=0), 1) - flat(dense.named)
    whitened = shifts @ torch.linalg.cholesky(dense.precision.detach())
    assert_near(whitened.T @ whitened / 20_000, torch.eye(43), 0.06)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("has_link", [False, True])
@pytest.mark.parametrize("kind", ["softmax", "bernoulli"])
def test_weights_ignored_targets_and_links(kind, has_link, reduction):
    model, (x, y), weight = mlp(), classification(), torch.tensor([0.5, 1, 2.0]).double()
    if kind == "softmax":
        y[2], link, losses = -100, nn.LogSoftmax(1), (nn.CrossEntropyLoss, nn.NLLLoss)
    else:
        y, link, losses = F.one_hot(y, 3).double(), nn.Sigmoid(), (nn.BCEWithLogitsLoss, nn.BCELoss)
    summed = Problem(model, losses[0](weight, reduction="sum"), (x, y))
    dense = Dense(model, summed.ggn, float(summed.value(*summed.run()).detach()))
    linked = nn.Sequential(model, link) if has_link else model
    loss = losses[has_link](weight, reduction=reduction)
    posterior = camber.Laplace(camber.Objective(linked, loss, cut((x, y), 3, 4)), "full")
    assert posterior.likelihood == kind
    assert_near(posterior.log_evidence(), dense.evidence)
    logits = moderated(model(x), dense.variance(jacobian(model, x)))
    expected = logits.softmax(1) if kind == "softmax" else logits.sigmoid()
    assert_near(posterior.predict(x).probabilities, expected)


@pytest.mark.parametrize(
    ("link", "move"),
    [
        (lambda z: z.log_softmax(2), lambda z: z[:, -1]),
        (lambda z: z.log_softmax(2), lambda z: z.mT),
        (lambda z: z.softmax(2).log(), lambda z: z.transpose(1, 2).contiguous()),
        (lambda z: torch.stack([F.log_softmax(z[:, t], 1) for t in (0, 1)], 1), lambda z: z.mT),
    ],
)
def test_the_logits_are_found_behind_a_link_whose_entries_move(link, move):
    inner, x = mlp(), torch.randn(5, 2, 4).double()
    plain = Net(lambda s, x: move(s.inner(x)), inner=inner)
    linked = Net(lambda s, x: move(link(s.inner(x))), inner=inner)
    y = torch.randint(3, plain(x)[:, 0].shape)
    expected = camber.Laplace(camber.Objective(plain, nn.CrossEntropyLoss(), (x, y))).predict(x)
    found = camber.Laplace(camber.Objective(linked, nn.NLLLoss(), (x, y))).predict(x)
    assert_near(found.mean, plain(x))
    assert_near(found.variance, expected.variance)


def test_log_probabilities_without_logits_warn():
    model = Net(lambda s, x: (z := s.inner(x)) - z.logsumexp(1, keepdim=True), inner=mlp())
    objective = camber.Objective(model, nn.NLLLoss(), classification())
    with pytest.warns(camber.CamberWarning, match="cannot find the logits"):
        camber.Laplace(objective).predict(objective)


def test_a_model_that_squeezes_a_last_batch_of_one():
    inner, (x, y) = nn.Linear(4, 1).double(), torch.randn(4, 5).double().split(4, 1)
    model = Net(lambda s, x: s.inner(x).squeeze(), inner=inner)
    objective = camber.Objective(model, nn.MSELoss(), cut((x, y[:, 0]), 3, 1))
    J = F.pad(x, (0, 1), value=1)
    variance = (J @ (J.T @ J + torch.eye(5)).inverse() @ J.T).diagonal()
    assert_near(camber.Laplace(objective, "full").predict(objective).variance, variance)
    assert_near(camber.ntk(objective), J @ J.T)


def test_a_saturated_sigmoid_keeps_its_uncertainty():
    model, x = nn.Sequential(nn.Linear(1, 1), nn.Sigmoid(), nn.Flatten(0)), torch.randn(5, 1)
    nn.init.ones_(model[0].weight)
    posterior = camber.Laplace(camber.Objective(model, nn.BCELoss(), (x, (x[:, 0] > 0).float())))
    assert 0.5 < posterior.predict(torch.tensor([[100.0]])).probabilities < 0.99


@pytest.mark.parametrize("is_turned", [False, True])
def test_classes_and_positions_of_the_same_number(is_turned):
    model, x, y = (
        nn.Conv1d(2, 3, 2).double(),
        torch.randn(5, 2, 4).double(),
        torch.randint(3, (5, 3)),
    )
    forward = (lambda m, b: (m(b[0]).mT, b[1])) if is_turned else None
    objective = camber.Objective(model, nn.CrossEntropyLoss(), (x, y), forward=forward)
    posterior = camber.Laplace(objective)
    direct, through = posterior.predict(x), posterior.predict(objective)
    expected = moderated(model(x), direct.variance).softmax(2 if is_turned else 1)
    assert_near(direct.probabilities, expected)
    assert_near(through.probabilities, expected.mT if is_turned else expected)


def test_chosen_outputs_and_draws():
    problem = zoo.make("tied_table_and_positions")
    posterior, x = camber.Laplace(problem.objective()), problem.batch[0]
    whole = posterior.predict(x, covariance=True)
    last, some = posterior.predict(x, outputs=(-1, [4, 1])), posterior.predict(x, outputs=slice(2))
    assert_near(last.variance, whole.variance[:, -1, [4, 1]])
    assert_near(last.probabilities, moderated(last.mean, last.variance).softmax(1))
    assert_near(some.variance, whole.variance[..., :2])
    with pytest.raises(camber.CamberError, match="no axis of classes"):
        _ = posterior.predict(x, outputs=(slice(None), 2)).probabilities
    for outputs in ([6], (0, 0, 0), [], 1.5):
        with pytest.raises(camber.CamberError, match="outputs"):
            posterior.predict(x, outputs=outputs)
    drawn = posterior.predict(x, covariance=True, draws=400)
    assert_near(drawn.mean, whole.mean)
    assert_near(drawn.variance, whole.variance, 0.15)
    assert_near(drawn.covariance, whole.covariance, 0.25)


def test_a_long_prediction_warns_at_the_start(monkeypatch):
    model, x = nn.Linear(2, 200), torch.randn(3, 2)
    train = camber.Objective(model, nn.CrossEntropyLoss(), (x, torch.arange(3)))
    posterior, clock = camber.Laplace(train, camber.KFAC()), iter(range(0, 10**6, 60))
    monkeypatch.setattr("time.perf_counter", lambda: next(clock))
    with pytest.warns(camber.CamberWarning, match="200 backward passes.*draws="):
        posterior.predict(x)


def heteroscedastic():
    def run(self, x):
        output = self.body(x)
        return D.Normal(output[:, 0], output[:, 1].exp())

    return Net(run, body=mlp(outputs=2))


@pytest.mark.parametrize("loss", [camber.FisherLoss(), lambda p, y: -p.log_prob(y).mean()])
def test_a_distribution_as_the_output(loss):
    model, x, y = heteroscedastic(), torch.randn(7, 4).double(), torch.randn(7).double()
    stacked = Net(lambda m, x: torch.stack([m.own(x).loc, m.own(x).scale], 1), own=model)
    rows, scale = jacobian(stacked, x), model(x).scale.detach()
    roots = (rows * torch.stack([1 / scale, 2**0.5 / scale], 1)[..., None]).flatten(0, 1)
    dense = Dense(model, roots.T @ roots, float(-model(x).log_prob(y).sum().detach()))
    posterior = camber.Laplace(camber.Objective(model, loss, cut((x, y), 3, 4)), "full")
    assert_near(posterior.log_evidence(), dense.evidence, 1e-7)
    found = posterior.predict(x)
    assert_near(found.variance, dense.variance(rows), 1e-7)
    assert_near(found.by_name(found.mean)["scale"], scale)


def test_a_policy_without_targets_predicts_and_has_no_evidence():
    model, (x, y) = mlp(), classification()
    loss = camber.FisherLoss(lambda logits: D.Categorical(logits=logits))
    posterior = camber.Laplace(camber.Objective(model, loss, x), "full")
    dense = Dense(model, Problem(model, nn.CrossEntropyLoss(reduction="sum"), (x, y)).ggn, 0)
    normalised = nn.Sequential(model, nn.LogSoftmax(1))
    expected = moderated(normalised(x), dense.variance(jacobian(normalised, x))).softmax(1)
    assert_near(posterior.predict(x).probabilities, expected)
    with pytest.raises(camber.CamberError, match="training targets"):
        posterior.log_evidence()
    before = posterior.predict(x).log_loss(model(x).argmax(1))
    posterior.tune(camber.Objective(model, loss, (x, model(x).argmax(1))))
    assert posterior.predict(x).log_loss(model(x).argmax(1)) < before


@pytest.mark.slow
@pytest.mark.parametrize("loss", [None, camber.CausalLMLoss()], ids=["own", "given"])
def test_an_adapter_on_a_padded_language_model(loss):
    from peft import LoraConfig, get_peft_model
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 7, "n_positions": 8, "n_embd": 4, "n_layer": 1, "n_head": 1}
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=0.5)
    adapter = LoraConfig(
        r=1, target_modules=["c_attn"], init_lora_weights=False, fan_in_fan_out=True
    )
    model = get_peft_model(GPT2LMHeadModel(config), adapter).double().eval()
    tokens, mask = torch.randint(7, (3, 4)), torch.arange(4) < torch.tensor([[4], [2], [3]])
    inputs = {"input_ids": tokens, "attention_mask": mask.long()}
    batch = {**inputs, "labels": tokens.masked_fill(~mask, -100)}
    summed = Problem(
        model,
        camber.CausalLMLoss(reduction="sum"),
        batch,
        lambda model, batch: (model(**inputs).logits, batch["labels"]),
    )
    dense = Dense(model, summed.ggn, float(summed.value(*summed.run()).detach()))
    objective = camber.Objective(model, loss, cut(batch, 1, 2))
    posterior = camber.Laplace(objective, "full")
    assert_near(posterior.log_evidence(), dense.evidence, 1e-5)
    expected = moderated(summed.run()[0], dense.variance(summed.jacobian.view(3, 28, -1)))
    for x in (inputs, objective):
        assert_near(posterior.predict(x).probabilities, expected.softmax(2), 1e-5)
    before = camber.CausalLMLoss()(expected, batch["labels"])
    after = posterior.tune(objective).predict(inputs)
    assert after.log_loss(F.pad(batch["labels"][:, 1:], (0, 1), value=-100)) <= before + 1e-6


def test_a_last_layer_under_a_penalty():
    model, (x, y) = mlp(), classification()
    options = {"params": "2", "penalty": lambda m: m[2].weight.square().sum()}
    posterior = camber.Laplace(
        camber.Objective(model, nn.CrossEntropyLoss(), (x, y), **options), "full"
    )
    hidden = model[:2](x).detach()
    summed = Problem(model[2], nn.CrossEntropyLoss(reduction="sum"), (hidden, y))
    dense = Dense(model[2], summed.ggn, float(summed.value(*summed.run()).detach()))
    assert_near(posterior.log_evidence(), dense.evidence)
    everything = camber.Objective(model, nn.CrossEntropyLoss(), (x, y))
    assert_near(posterior.predict(everything).variance, dense.variance(jacobian(model[2], hidden)))


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        (lambda o, t: F.cross_entropy(o / 2, t), {}, "does not recognise"),
        (nn.NLLLoss(), {}, "follows no log-softmax"),
        (F.cross_entropy, {"noise": 0.5}, "has no noise"),
        (F.cross_entropy, {"prior_precision": 0}, "must be positive"),
        (F.cross_entropy, {"prior_precision": {"0.weight": 1}}, "Missing"),
        (F.cross_entropy, {"temperature": float("nan")}, "finite"),
        (F.cross_entropy, {"curvature": camber.DiagHessian()}, "curvature must be"),
        (F.cross_entropy, {"curvature": 0}, "positive integer"),
    ],
)
def test_refusals(loss, options, message):
    with pytest.raises(camber.CamberError, match=message):
        camber.Laplace(camber.Objective(mlp(), loss, classification()), **options)


def test_refusals_of_what_would_give_another_posterior():
    model, (x, y) = mlp(), classification()
    scaled = camber.Objective(
        model, F.cross_entropy, (x, y), forward=lambda m, b: (m(b[0]) / 2, b[1])
    )
    posterior = camber.Laplace(scaled)
    assert_near(posterior.predict(scaled).mean, model(x).detach() / 2)
    with pytest.raises(camber.CamberError, match="ObjectiveSum"):
        posterior.predict(scaled + scaled)
    with pytest.raises(camber.CamberError, match="same `forward`"):
        posterior.predict(x)
    batch = x, y.double()
    masked = camber.Objective(
        heteroscedastic(), lambda p, y: -(p.log_prob(y) * (y > 1)).sum(), batch
    )
    with pytest.raises(camber.CamberError, match="no multiple"):
        camber.Laplace(masked)
    with pytest.raises(camber.CamberError, match="do not fit"):
        camber.Laplace(camber.Objective(heteroscedastic(), camber.FisherLoss(), (x, x[:, :1])))
