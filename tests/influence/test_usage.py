"""Positions, streams, queries, damping and refusals."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, strategies as st
from scipy.stats import spearmanr
from torch import nn
from torch.nn import functional as F
from torch.utils import data
from torch.utils.data import DataLoader, TensorDataset

import camber
from benchmarks.measuring import peak_bytes
from camber import CamberError
from tests import zoo
from tests.influence.references import damped, expected_scores, expected_self_scores
from tests.reference import Net, Problem, assert_near, classification, cut, mlp


@pytest.fixture
def problem():
    return Problem(mlp(), nn.CrossEntropyLoss(), classification(11))


def on(problem, source, **options):
    return camber.Objective(problem.model, problem.loss, source, **options)


def plain(problem, queries=None):
    return expected_scores(problem, damped(0 * problem.ggn, 1), queries)


class Counted:
    def __init__(self, batches):
        self.batches, self.passes = batches, 0

    def __iter__(self):
        self.passes += 1
        return iter(self.batches)


LOADERS = {
    "shuffled": lambda d: DataLoader(d, 4, shuffle=True),
    "own generator": lambda d: DataLoader(d, 4, shuffle=True, generator=torch.Generator()),
    "dropping its last": lambda d: DataLoader(d, 4, shuffle=True, drop_last=True),
    "reversed": lambda d: DataLoader(d, 3, sampler=range(10, -1, -1)),
    "bucketed": lambda d: DataLoader(d, batch_sampler=[[9, 2], [10, 0, 5, 1], [3], [8, 7, 6, 4]]),
    "indexed by batch": lambda d: DataLoader(
        d, None, sampler=data.BatchSampler(data.RandomSampler(d), 4, False)
    ),
    "of whole batches": lambda d: DataLoader(cut(d.tensors, 5, 2, 4), None, shuffle=True),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_scores_follow_the_data_set(problem, kind, tmp_path):
    train, queries = (on(problem, LOADERS[kind](TensorDataset(*problem.batch))) for _ in "ab")
    camber.collect(train, camber.Loss())  # This keeps the batches in a shuffled order.
    state = torch.get_rng_state()
    influence = camber.Influence(train, camber.KFLR(), 0.1)
    matrix = damped(camber.collect(problem.objective(), camber.KFLR()).to_dense(), 0.1)
    expected = expected_scores(problem, matrix)
    assert_near(influence.scores(queries), expected)
    assert_near(influence.scores(queries, per="term")[..., 0], expected)
    assert_near(influence.self_scores(), expected_self_scores(problem, matrix))
    for top in (influence.top(queries, 3), influence.index(tmp_path, shard=3).top(queries, 3)):
        assert torch.equal(top.indices, expected.topk(3).indices)
    assert torch.equal(torch.get_rng_state(), state)


def test_samples_that_a_sampler_leaves_out_score_zero(problem):
    chosen = [7, 2, 9, 4]
    loader = DataLoader(TensorDataset(*problem.batch), 3, sampler=data.SubsetRandomSampler(chosen))
    influence = camber.Influence(on(problem, loader), None)
    expected = torch.zeros(11, 11, dtype=torch.float64)
    expected[:, chosen] = plain(problem)[:, chosen] * 11 / 4
    assert_near(influence.scores(problem.objective()), expected)
    assert set(influence.top(problem.objective(), 99).indices.flatten().tolist()) == set(chosen)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": [1, 2, 1]}, "more than once"),
        ({"collate_fn": lambda items: data.default_collate(items[1:])}, "one sample for each"),
        ({"collate_fn": lambda items: data.default_collate(items * 2)}, "one sample for each"),
    ],
)
def test_a_loader_without_positions_is_refused(problem, options, message):
    train = on(problem, DataLoader(TensorDataset(*problem.batch), 4, **options))
    with pytest.raises(CamberError, match=message):
        camber.Influence(train, None).self_scores()


def test_data_that_changes_its_order_is_refused(problem):
    source = Counted(cut(problem.batch, 5, 6))
    influence = camber.Influence(on(problem, source))
    source.batches.reverse()
    with pytest.raises(CamberError, match="another order"):
        influence.self_scores()


def test_a_generator_is_streamed_once(problem):
    train = on(problem, (problem.batch for _ in range(40)), memory=20_000)  # It holds 18 kB.
    influence = camber.Influence(train, None)
    queries = cut(problem.batch, 2, 9)[0]
    assert_near(influence.scores(on(problem, queries)), plain(problem, queries).repeat(1, 40) / 40)
    assert train.data.kept is None
    with pytest.raises(CamberError, match="read already"):
        influence.self_scores()
    with pytest.raises(CamberError, match="generator"):
        camber.collect(train, camber.Loss())


def test_a_generator_is_kept_where_the_curvature_is_collected(problem):
    influence = camber.Influence(on(problem, iter(cut(problem.batch, 5, 6))), damping=0.1)
    matrix = damped(influence.curvature.to_dense(), 0.1)
    assert_near(influence.scores(problem.objective()), expected_scores(problem, matrix))
    assert_near(influence.self_scores(), expected_self_scores(problem, matrix))


def test_one_pass_serves_all_queries_that_fit():
    model = nn.Sequential(nn.Linear(40, 50), nn.Tanh(), nn.Linear(50, 3)).double()
    problem = Problem(model, nn.CrossEntropyLoss(), classification(12, 40))
    size, found = 8 * 2203, {}
    for fitting, rank, passes in ((12, None, 1), (5, None, 3), (12, 2, 1), (5, 2, 1)):
        source = Counted(cut(problem.batch, 5, 7))
        influence = camber.Influence(on(problem, source, memory=2 * fitting * size), None)
        scores = influence.scores(problem.objective(7, 1, 4), rank=rank)
        assert source.passes == passes
        assert_near(scores, found.setdefault(rank, scores))
    assert_near(found[2], found[None], 1e-7)  # One row for each sample gives rank one.


@pytest.mark.slow
@pytest.mark.parametrize("job", ["top", "index"])
def test_peak_memory_does_not_grow_with_the_data(job, tmp_path, device):
    model, peaks = nn.Sequential(nn.Linear(30, 30), nn.ReLU(), nn.Linear(30, 3)), []
    for count in (200, 2000):
        x, y = torch.randn(count, 30), torch.randint(3, (count,))
        loader = DataLoader(TensorDataset(x, y), 100, shuffle=True)
        train, queries = (
            camber.Objective(model, F.cross_entropy, d) for d in (loader, (x[:9], y[:9]))
        )

        def run(train=train, queries=queries, count=count):
            influence = camber.Influence(train)
            source = (
                influence if job == "top" else influence.index(tmp_path / str(count), shard=100)
            )
            source.top(queries)

        peaks.append(peak_bytes(run, device))
    assert peaks[1] < 1.02 * peaks[0]


@given(st.integers(1, 14), st.booleans(), st.sampled_from([None, 2]))
@pytest.mark.slow
def test_top_is_the_extreme_of_the_scores(k, largest, micro_batch):
    torch.manual_seed(k)
    problem = Problem(mlp(), nn.CrossEntropyLoss(reduction="sum"), classification(11))
    influence = camber.Influence(problem.objective(3, 1, 7, micro_batch=micro_batch), None)
    values, indices = influence.top(problem.objective(micro_batch=micro_batch), k, largest)
    expected = plain(problem).topk(min(k, 11), largest=largest)
    assert_near(values, expected.values)
    assert torch.equal(indices, expected.indices)


def test_class_weights_from_the_batch_do_not_reach_a_query(problem):
    def forward(model, batch):
        weights = 1 / (1 + batch[1].bincount(minlength=3)).double()
        return F.cross_entropy(model(batch[0]), batch[1], weights, reduction="sum")

    queries = camber.Objective(problem.model, None, problem.batch, forward=forward)
    scores, g = (
        camber.Influence(problem.objective(), None).scores(queries),
        problem.sample_gradients,
    )
    assert_near(scores, g / 2 @ g.T / 11)


def test_a_query_has_its_own_measurement(problem):
    def margins(logits, labels):
        others = logits.masked_fill(F.one_hot(labels, 3).bool(), -math.inf)
        return others.logsumexp(1) - logits.gather(1, labels[:, None])[:, 0]

    x, y = problem.batch
    gradients = torch.stack([problem.slope(value) for value in margins(problem.model(x), y)])
    influence = camber.Influence(problem.objective(), None)
    for loss, forward in (
        (lambda logits, labels: margins(logits, labels).mean(), None),
        (lambda logits, labels: margins(logits, labels).sum(), None),
        (None, lambda model, batch: margins(model(batch[0]), batch[1])),
        (None, lambda model, batch: margins(model(batch[0]), batch[1]).mean()),
    ):
        queries = camber.Objective(problem.model, loss, (x, y), forward=forward)
        assert_near(influence.scores(queries), gradients @ problem.sample_gradients.T / 11)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_each_token_has_its_score(reduction):
    model = zoo.make("tied_table_and_positions").model
    tokens = torch.randint(6, (5, 5))
    labels = tokens.masked_fill(torch.arange(5) >= torch.tensor([5, 2, 4, 3, 5])[:, None], -100)
    problem = Problem(model, camber.CausalLMLoss(reduction=reduction), (tokens, labels))
    terms = F.cross_entropy(model(tokens)[:, :-1].mT, labels[:, 1:], reduction="none")
    each = torch.stack([problem.slope(term) for term in terms.flatten()]).view(5, 4, -1)
    counts = (labels[:, 1:] >= 0).sum(1) if reduction == "mean" else torch.tensor([1])
    expected = torch.einsum("qp,ntp->qnt", each.sum(1) / counts[:, None], each) / counts.sum()
    influence = camber.Influence(problem.objective(2, 3, micro_batch=2), None)
    assert_near(influence.scores(problem.objective(), per="term"), F.pad(expected, (0, 1)))
    assert_near(influence.scores(problem.objective()), expected.sum(2))


def test_a_models_own_loss_of_two_heads():
    def forward(model, batch):
        hidden, (_, classes, words) = model(batch[0]), batch
        first = F.cross_entropy(hidden[:, 0], classes)
        return first + 0.5 * F.cross_entropy(hidden[:, 1:].flatten(0, 1), words.flatten())

    x, classes, words = zoo.real(3, 4), zoo.ids(3), zoo.ids(3, 2)
    words[1, 0] = words[2, 1] = -100
    problem = Problem(mlp(), None, (x, classes, words), forward)
    hidden = problem.model(x)
    first = F.cross_entropy(hidden[:, 0], classes, reduction="none")
    second = 0.5 * F.cross_entropy(hidden[:, 1:].mT, words, reduction="none")
    terms = torch.cat([first[:, None] / 5, second / 8], 1)
    each = torch.stack([problem.slope(term) for term in terms.flatten()]).view(5, 3, -1)
    alone = torch.stack([problem.slope(x) for x in first + second.sum(1) / (words >= 0).sum(1)])
    expected = torch.einsum("qp,ntp->qnt", alone, each)
    influence = camber.Influence(problem.objective(2, 3), None)
    assert_near(influence.scores(problem.objective(4, 1)), expected.sum(2))
    assert_near(influence.scores(problem.objective(), per="term"), expected)


def test_the_default_damping_is_a_tenth_of_each_blocks_mean(problem):
    def damping(dense, layout):
        means = [
            dense.diagonal()[s].mean().expand(s.stop - s.start) for s in layout.slices.values()
        ]
        return torch.cat(means).diag() / 10

    train = problem.objective(5, 6)
    K = camber.collect(train, camber.EKFAC(samples=None))
    for curvature, dense in (
        (K, K.to_dense()),
        (camber.DiagGGN(), problem.ggn.diagonal().diag()),
        (camber.GGN(train), problem.ggn),
    ):
        influence = camber.Influence(train, curvature, preconditioner=K)
        matrix = dense + damping(dense, train.layout)
        assert_near(influence.scores(problem.objective()), expected_scores(problem, matrix), 1e-6)
        assert_near(influence.self_scores(), expected_self_scores(problem, matrix), 1e-6)


def test_rounding_in_a_block_without_curvature_is_not_amplified():
    def run(self, x):  # The softmax ignores the shift, as attention ignores a key's bias.
        return self.body(x) + self.shift

    model = Net(run, body=mlp(), shift=torch.zeros(1)).float()
    x, y = classification(20)
    both, alone = (
        camber.Influence(camber.Objective(model, F.cross_entropy, (x.float(), y), params=p, seed=0))
        for p in (None, model.body)
    )
    assert_near(both.self_scores(), alone.self_scores(), 1e-4)


def test_a_saved_curvature_serves_another_type(problem, tmp_path):
    K = camber.collect(problem.objective(), camber.EKFAC(bias="joint"))
    expected = expected_scores(problem, damped(K.to_dense(), 0.1))
    camber.save(tmp_path / "K", K)
    x, y = problem.batch
    train = replace(problem, model=problem.model.float(), batch=(x.float(), y)).objective()
    scores = camber.Influence(train, camber.load(tmp_path / "K"), 0.1).scores(train)
    assert scores.dtype == torch.float32
    assert_near(scores, expected, 1e-5)


def test_queries_take_the_training_parameters(problem):
    problem.model[2].requires_grad_(False)
    influence = camber.Influence(problem.objective(params="2.weight"), None)
    scores = influence.scores(problem.objective(penalty=lambda m: m[2].weight.sum()))
    problem.model.requires_grad_(False)[2].weight.requires_grad_()
    assert_near(scores, plain(problem))


def test_one_dropout_mask_serves_every_call(problem):
    model = nn.Sequential(nn.Dropout(0.5), problem.model)
    train = camber.Objective(model, problem.loss, cut(problem.batch, 5, 6))
    with pytest.warns(camber.CamberWarning, match="dropout"):  # noqa: PT031
        influence = camber.Influence(train)
        assert_near(influence.scores(train).diagonal(), influence.self_scores())


def test_exact_scores_predict_leaving_one_out():
    x = torch.randn(155, 6, dtype=torch.float64)
    y, decay = torch.bernoulli((x[:, 0] - x[:, 1]).sigmoid()), 0.05

    def fit(kept):
        w = torch.zeros(6, dtype=torch.float64)
        for _ in range(12):  # Newton's method
            p = (x[:150] @ w).sigmoid()
            hessian = damped(x[:150].T * (kept * p * (1 - p)) @ x[:150] / 150, decay)
            w -= torch.linalg.solve(hessian, x[:150].T @ (kept * (p - y[:150])) / 150 + decay * w)
        return w

    def losses(w):
        return F.binary_cross_entropy_with_logits(x[150:] @ w, y[150:], reduction="none")

    model = nn.Linear(6, 1, bias=False).double()
    model.weight.data[0] = fit(torch.ones(150))
    changes = torch.stack(
        [losses(fit(k)) - losses(model.weight.data[0]) for k in 1 - torch.eye(150)]
    )
    loss, y2 = nn.BCEWithLogitsLoss(), y[:, None]
    train = camber.Objective(
        model, loss, (x[:150], y2[:150]), penalty=lambda m: decay / 2 * m.weight.square().sum()
    )
    queries = camber.Objective(model, loss, (x[150:], y2[150:]))
    scores = camber.Influence(train, camber.Hessian(train), 0.0).scores(queries)
    for predicted, measured in zip(scores, changes.T, strict=True):
        assert torch.stack([predicted, measured]).corrcoef()[0, 1] > 0.99
    assert_near(scores, changes.T, 0.1)


def test_lds_is_the_mean_rank_correlation():
    scores, masks = torch.randn(4, 30), torch.rand(20, 30) < 0.5
    predicted = (~masks).float() @ scores.T
    assert camber.lds(scores, masks, predicted.exp()) == pytest.approx(1)
    values = (predicted + 3 * torch.randn(20, 4)).round()  # with ties
    each = [spearmanr(a.cpu(), b.cpu())[0] for a, b in zip(predicted.T, values.T, strict=True)]
    assert camber.lds(scores, masks.long(), values) == pytest.approx(sum(each) / 4)
    with pytest.raises(CamberError, match=r"values \(S, Q\)"):
        camber.lds(scores, masks, values.T)
    with pytest.raises(CamberError, match="only 0 and 1"):
        camber.lds(scores, 2 * masks, values)


def test_mistakes_are_named(problem):
    train = problem.objective()
    influence, other = camber.Influence(train), replace(problem, model=mlp()).objective()
    for message, call in {
        "not the class": lambda: camber.Influence(train, camber.EKFAC),
        "no curvature": lambda: camber.Influence(train, camber.Variance()),
        "not a str": lambda: camber.Influence(train, "ekfac"),
        "is an inverse": lambda: camber.Influence(train, influence.curvature.inverse(1.0)),
        "other parameters": lambda: camber.Influence(train, influence.curvature.block("0.*")),
        "at least 0": lambda: camber.Influence(train, damping=-1),
        "own model": lambda: influence.scores(other),
        "not a tuple": lambda: influence.scores(problem.batch),
        "per must be": lambda: influence.scores(train, per="token"),
        "k must be": lambda: influence.top(train, 0),
        "gave no sample": lambda: influence.scores(on(problem, [], single_batch=False)),
    }.items():
        with pytest.raises(CamberError, match=message):
            call()
    problem.model[0].bias.data += 1
    with pytest.raises(CamberError, match="changed"):
        influence.scores(train)


def test_a_gradient_that_is_not_finite_is_refused():
    model = Net(lambda self, x: self.body(x).square().sqrt(), body=nn.Linear(4, 3, False).double())
    x, y = classification()
    queries = camber.Objective(model, F.cross_entropy, (x[:2], y[:2]))
    x[5] = 0
    influence = camber.Influence(camber.Objective(model, F.cross_entropy, (x, y)), None)
    for call in (influence.scores, lambda queries: influence.top(queries, 1, largest=False)):
        with pytest.raises(CamberError, match="not finite"):
            call(queries)
