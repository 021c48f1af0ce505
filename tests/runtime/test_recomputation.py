"""Recomputed blocks, and chunks of attention and of logits, change memory and no number."""

import copy
import ctypes
import gc
from functools import partial

import pytest
import torch
import transformers
from hypothesis import given, strategies as st
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import camber
from benchmarks.measuring import peak_bytes
from camber.autograd.replacements import chunks
from tests import zoo

LOSS = nn.CrossEntropyLoss()
TINY = 2000  # A budget in which every block is recomputed.


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scale, x):
        ctx.save_for_backward(x)
        ctx.scale = scale
        return scale * x * x

    @staticmethod
    def backward(ctx, cotangent):
        return None, 2 * ctx.scale * ctx.saved_tensors[0] * cotangent


def writes_in_place(block, x, state):
    y = block.second(block.first(x).relu_().sin())
    y[:, :2] *= 3
    return y.add_(x)


def writes_to_a_buffer(block, x, state):
    early = (block.first(x) * block.count.exp()).tanh()
    block.count += 0.25
    return block.second((early + block.count).tanh())


def writes_to_its_input_later(block, x, state):
    shift = state.setdefault("shift", torch.ones_like(x).detach())
    y = block.second((block.first(x) + shift).tanh())
    shift.mul_(-2)
    return y


def fills_a_cache(block, x, state):
    state.setdefault("cache", []).append(block.first(x).tanh())
    return block.second(torch.stack(state["cache"]).square().mean(0).sin())


def fills_through_numpy(block, x, state):
    gate = torch.zeros(x.shape, dtype=x.dtype, device="cpu")
    gate.numpy()[:] = 0.7
    return block.second((block.first(x) * gate.to(x.device)).tanh())


def hooks_its_gradient(block, x, state):
    y = block.first(x).tanh()
    y.register_hook(lambda gradient: None)
    return block.second(y.sin())


BLOCKS = {
    "plain": lambda block, x, state: x + block.second(block.first(x).tanh()),
    "dropout": lambda block, x, state: block.second(F.dropout(block.first(x), 0.3).tanh()),
    "custom": lambda block, x, state: block.second(Square.apply(0.5, block.first(x).tanh())),
    "sorted": lambda block, x, state: block.second(block.first(x).sort(1).values.tanh()),
    "tied": lambda block, x, state: F.linear(block.first(x).tanh(), state["weight"]).sin(),
    "normed": lambda block, x, state: block.second(F.layer_norm(block.first(x), [5]).tanh()),
    "complex": lambda block, x, state: block.second(
        torch.fft.fft(block.first(x)).conj().sin().real
    ),
    **{
        f.__name__: f
        for f in (
            writes_in_place,
            writes_to_a_buffer,
            writes_to_its_input_later,
            fills_a_cache,
            fills_through_numpy,
            hooks_its_gradient,
        )
    },
}


class Block(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.first, self.second = kind, nn.Linear(5, 5), nn.Linear(5, 5)
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x, state):
        return BLOCKS[self.kind](self, x, state)


class Stack(nn.Module):
    def __init__(self, kinds, reentrant=None):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(map(Block, kinds)), nn.Linear(5, 3)
        self.reentrant = reentrant
        self.double()

    def forward(self, x):
        state = {"weight": self.blocks[0].first.weight}
        for block in self.blocks:
            if self.reentrant is None:
                x = block(x, state)
            else:
                x = checkpoint(block, x, state, use_reentrant=self.reentrant)
        return self.head(x)


def results(objective, *quantities):
    vector = torch.linspace(-1, 1, objective.layout.size, dtype=torch.float64).sin()
    hessian, ggn = camber.Hessian(objective), camber.GGN(objective)
    found = camber.collect(objective, camber.Gradient(), *quantities)
    products = [hessian @ vector, hessian @ vector.flip(0), ggn @ vector]
    return products + [flat(x.values()) if isinstance(x, dict) else x @ vector for x in found]


def assert_same(found, expected, tolerance=1e-11):
    for mine, theirs in zip(found, expected, strict=True):
        assert (mine - theirs).norm() <= tolerance * theirs.norm()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The model draws random numbers")
@given(
    st.lists(st.sampled_from(list(BLOCKS)), min_size=2, max_size=4), st.booleans(), st.booleans()
)
def test_recomputation_changes_no_result(kinds, is_asked, reentrant):
    torch.manual_seed(0)
    model, batch = Stack(kinds), (torch.randn(3, 5).double(), torch.arange(3))
    batch = batch if is_asked else tuple(x[:1] for x in batch)
    quantities = camber.Variance(), camber.DiagGGN(), camber.ClippedGradient(0.1), camber.KFLR()
    expected = results(camber.Objective(model, LOSS, batch, seed=1), *quantities)
    model.reentrant = reentrant if is_asked else None
    objective = camber.Objective(model, LOSS, batch, seed=1, memory=None if is_asked else TINY)
    assert_same(results(objective, *quantities), expected)
    assert not any(block.count for block in model.blocks)


@pytest.mark.parametrize("kind", sorted(set(BLOCKS) - {"dropout", "writes_to_a_buffer"}))
def test_the_hessian_of_checkpointed_blocks_is_autograds(kind):
    model, x, y = Stack([kind] * 3), torch.randn(4, 5).double(), torch.arange(4) % 3
    leaves = list(model.parameters())
    vector = torch.randn(len(flat(leaves)), dtype=torch.float64)
    first = torch.autograd.grad(
        LOSS(model(x), y), leaves, create_graph=True, materialize_grads=True
    )
    expected = flat(torch.autograd.grad(flat(first) @ vector, leaves, materialize_grads=True))
    model.reentrant = False
    assert_same([camber.Hessian(camber.Objective(model, LOSS, (x, y))) @ vector], [expected])


@pytest.mark.slow
@pytest.mark.parametrize("name", zoo.PROBLEMS)
def test_the_zoo_in_recomputed_blocks_and_a_tiny_budget(name):
    problem, plain = zoo.make(name), zoo.make(name)
    problem.model.forward = partial(checkpoint, problem.model.forward, use_reentrant=False)
    objective, each = problem.objective(memory=3000), plain.sample_gradients
    vector, bound = torch.randn_like(each[0]), float(each.norm(dim=1).median())
    assert_same([camber.Hessian(objective) @ vector], [plain.hessian_times(vector)], 1e-6)
    quantity = camber.ClippedGradient(bound)
    clipped, expected = (
        camber.collect(x, quantity).values() for x in (objective, plain.objective())
    )
    assert_same(
        [camber.GGN(objective) @ vector, flat(clipped)], [plain.ggn @ vector, flat(expected)], 1e-9
    )


@pytest.mark.parametrize("kind", [camber.Hessian, camber.GGN])
def test_products_of_recomputed_blocks_are_right_within_a_backward_pass(kind):
    model, batch = Stack(["plain", "custom"]), (torch.randn(4, 5).double(), torch.arange(4) % 3)
    dense = kind(camber.Objective(model, LOSS, batch)).to_dense()
    model.reentrant = False
    A, v = kind(camber.Objective(model, LOSS, batch)), torch.randn_like(dense[0]).requires_grad_()
    damped, ones = dense + 9 * torch.eye(len(v)), torch.ones_like(v)
    found = [torch.autograd.grad(y.sum(), v)[0] for y in (A @ v, camber.solve(A, v, damping=9).x)]
    assert_same(found, [dense @ ones, torch.linalg.solve(damped, ones)], 1e-7)


def test_batch_norm_keeps_its_statistics_when_recomputed():
    layers = [nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Tanh()) for _ in range(6)]
    model, batch = nn.Sequential(*layers).double(), (torch.randn(4, 5).double(), torch.arange(4))
    before = copy.deepcopy(model.state_dict())
    expected = results(camber.Objective(model, LOSS, batch), camber.Gradient())
    assert_same(
        results(camber.Objective(model, LOSS, batch, memory=TINY), camber.Gradient()), expected
    )
    torch.testing.assert_close(model.state_dict(), before)


def test_a_write_that_no_operation_shows_is_refused():
    class Unseen(nn.Linear):
        def forward(self, x):
            return checkpoint(self.block, x, use_reentrant=False).sin()

        def block(self, x):
            gate = torch.zeros_like(x)
            address = gate.untyped_storage().data_ptr()
            (ctypes.c_float * gate.numel()).from_address(address)[:] = [1.0] * gate.numel()
            return super().forward(x * gate).tanh()

    model = Unseen(5, 3, device="cpu")
    objective = camber.Objective(model, LOSS, (torch.randn(4, 5), torch.arange(4) % 3))
    with pytest.raises(camber.CamberError, match="recomputed"):
        camber.collect(objective, camber.Gradient())


@pytest.mark.parametrize("mask", ["none", "causal", "padding", "rows", "learned"])
@pytest.mark.parametrize(("heads", "keys"), [(4, 7), (2, 9), (2, 5)])
def test_chunked_attention_has_the_plain_derivatives_to_third_order(mask, heads, keys):
    shapes = (2, 4, 7, 3), (2, heads, keys, 3), (2, heads, keys, 3), (4, 7, keys)
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    options = {
        "none": {"scale": 0.3},
        "causal": {"is_causal": True},
        "padding": {"attn_mask": torch.arange(keys) < torch.tensor([3, 5]).view(2, 1, 1, 1)},
        "rows": {"attn_mask": torch.rand(2, 1, 7, keys) < 0.5},
        "learned": {"attn_mask": leaves[3]},
    }[mask] | {"enable_gqa": heads != 4}

    def derivatives(output):
        found = [output]
        for _ in range(3):
            scalar = found[-1].sin().sum()
            parts = torch.autograd.grad(scalar, leaves, create_graph=True, materialize_grads=True)
            found.append(flat(parts))
        return found

    with sdpa_kernel(SDPBackend.MATH):
        expected = derivatives(F.scaled_dot_product_attention(*leaves[:3], **options))
    assert_same(derivatives(chunks.attention(700, *leaves[:3], **options)), expected, 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("frozen", "form"),
    [(None, "weighted"), ("0.*", "plain"), ("2.*", "soft"), ("2.weight", "plain")],
)
def test_many_logits_give_what_their_parts_do(frozen, form):
    """The whole is worked through in chunks, and with a head. Each small batch is not."""
    rows, classes = 1400, 8000
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, classes)).double()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(frozen is None or not name.startswith(frozen.rstrip("*")))
    x, y = torch.randn(rows, 3).double(), torch.randint(classes, (rows,))
    y[::5] = -100
    y = torch.rand(rows, classes).double() / classes if form == "soft" else y
    weights = torch.rand(classes).double() if form == "weighted" else None
    loss = nn.CrossEntropyLoss(weights, label_smoothing=0.1 * (form != "plain"))
    parts = camber.Objective(
        model, loss, list(zip(x.split(700), y.split(700), strict=True)), memory=1e10
    )
    whole = camber.Objective(model, loss, (x, y), memory=2e9)
    assert_same(results(whole, camber.Variance()), results(parts, camber.Variance()), 1e-9)


def llama(words, layers=8, **options):
    config = transformers.LlamaConfig(
        vocab_size=words,
        hidden_size=64,
        intermediate_size=172,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        **options,
    )
    return transformers.LlamaForCausalLM(config).eval()


def text(words, length):
    ids = torch.randint(words, (1, length))
    return {"input_ids": ids, "labels": ids}


def test_a_language_model_with_a_cache_gives_the_same_in_any_budget():
    model, batch = llama(50, 3, use_cache=True).double(), text(50, 40)
    expected = results(camber.Objective(model, data=batch), camber.SampleSquaredNorms())
    found = results(camber.Objective(model, data=batch, memory=2e5), camber.SampleSquaredNorms())
    assert_same(found[:4], expected[:4], 1e-5)  # Its norm layers compute in float32.


JOBS = {
    "norms": lambda objective: camber.collect(objective, camber.SampleSquaredNorms()),
    "variance": lambda objective: camber.collect(objective, camber.Variance()),
    "clipped": lambda objective: camber.collect(objective, camber.ClippedGradient(1.0)),
    "kfac": lambda objective: camber.collect(objective, camber.KFAC()),
    "ggn": lambda objective: camber.GGN(objective) @ torch.ones(objective.layout.size),
    "hessian": lambda objective: camber.Hessian(objective) @ torch.ones(objective.layout.size),
}


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
def test_one_long_sample_stays_within_memory_unasked(job, device):
    model, batch, memory = llama(100, 16, use_cache=False), text(100, 768), 6e7
    unlimited = peak_bytes(lambda: model(**batch).loss.backward(), device)
    objective = camber.Objective(model, data=batch, memory=memory)
    assert peak_bytes(lambda: JOBS[job](objective), device) < memory < unlimited


@pytest.mark.slow
@pytest.mark.parametrize("job", ["hessian", "ggn", "kfac"])
def test_a_large_vocabulary_fits_in_three_times_its_logits(job, device):
    model, batch = llama(10000, 1, use_cache=False), text(10000, 2048)
    objective = camber.Objective(model, data=batch, memory=3 * 4 * 10000 * 2048)
    assert peak_bytes(lambda: JOBS[job](objective), device) < objective.memory


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.slow
def test_nothing_waits_for_the_garbage_collector(job):
    model = Stack(["plain", "custom"], reentrant=False).float()
    objective = camber.Objective(model, LOSS, (torch.randn(4, 5), torch.arange(4) % 3))
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        JOBS[job](objective)
        gc.collect()
        kinds = {type(found).__name__ for found in gc.garbage}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert not kinds & {"Block", "Tape", "UntypedStorage", "MicroBatch"}


def test_a_sample_that_cannot_fit_is_refused_before_any_backward_pass():
    model, backward = llama(100, 1, attn_implementation="eager"), []
    model.lm_head.register_full_backward_hook(lambda *arguments: backward.append(1))
    objective = camber.Objective(model, data=text(100, 1500), memory=7e7)
    with pytest.raises(camber.CamberError, match=r"sample.* needs \d+ MB of memory, and 70 MB"):
        JOBS["hessian"](objective)
    assert not backward


class Crowded(nn.Linear):
    most = 3

    def forward(self, x):
        if len(x) > self.most:
            raise torch.OutOfMemoryError("out of memory")
        return super().forward(x).tanh()


@pytest.mark.parametrize("job", JOBS)
def test_a_job_that_runs_out_of_memory_goes_on_in_smaller_micro_batches(job):
    model, x, y = Crowded(4, 3), torch.randn(22, 4), torch.arange(22) % 3
    data = [(x[:2], y[:2]), (x[2:], y[2:])]
    objective = camber.Objective(model, LOSS, data, seed=0)
    with pytest.warns(camber.CamberWarning, match="ran out of memory"):
        found = JOBS[job](objective)
    expected = JOBS[job](
        camber.Objective(model, LOSS, data, micro_batch=objective.micro_batch, seed=0)
    )
    assert objective.micro_batch == 2
    torch.testing.assert_close(*(x.to_dense() if job == "kfac" else x for x in (found, expected)))


@pytest.mark.filterwarnings("ignore:The device ran out of memory")
def test_a_job_that_never_fits_ends_with_a_clear_error():
    model = Crowded(4, 3)
    model.most = 0
    objective = camber.Objective(model, LOSS, (torch.randn(9, 4), torch.arange(9) % 3))
    with pytest.raises(camber.CamberError, match="ran out of memory with 1 sample at once"):
        camber.collect(objective, camber.Gradient())
