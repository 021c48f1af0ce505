"""Memory that is used again, and never while anything can still read it."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

import camber
from camber.objective import recycling
from tests.reference import assert_near

SHAPE = (4, 1024)


@pytest.fixture(autouse=True)
def _small_tensors_too(monkeypatch, device):
    if device.type != "cpu":
        pytest.skip("an accelerator has PyTorch's caching allocator")
    monkeypatch.setattr(recycling, "_LARGE", 0)
    monkeypatch.setattr(recycling, "_KEPT_FOR", 600)
    monkeypatch.setattr(recycling, "_recent", {})


def lent(shape=SHAPE, dtype=torch.float32):
    return recycling.empty(torch.empty(0, dtype=dtype), shape, "test")


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_memory_is_used_again_as_an_ordinary_tensor(mode):
    with mode():
        lent().fill_(7)
    again = lent()
    assert (again == 7).all()
    assert not again.is_inference()
    assert again.resize_(8, 1024).shape == (8, 1024)


def test_a_loop_that_holds_its_last_result_takes_turns_in_two_blocks():
    addresses = []
    for _ in range(6):
        result = lent()
        addresses.append(result.data_ptr())
    assert addresses == addresses[:2] * 3
    assert addresses[0] != addresses[1]


def test_no_more_than_two_are_kept():
    results = [lent() for _ in range(5)]
    kept = [block.memory.data_ptr() for block in recycling._recent["test"]]
    assert kept == [result.data_ptr() for result in results[-2:]]


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
@pytest.mark.parametrize(
    ("hold", "read"),
    [
        (lambda x: x[1:], torch.as_tensor),
        (torch.detach, torch.as_tensor),
        (lambda x: x.data, torch.as_tensor),
        (lambda x: x.view(torch.int32), lambda held: held.view(torch.float32)),
        (nn.Parameter, torch.as_tensor),
        (torch.Tensor.numpy, torch.as_tensor),
        (torch.to_dlpack, torch.from_dlpack),
        (torch.Tensor.untyped_storage, lambda held: torch.empty(0).set_(held)),
    ],
    ids=["slice", "detach", "data", "bits", "parameter", "numpy", "dlpack", "storage"],
)
def test_memory_that_anything_holds_is_left_alone(hold, read, mode):
    with mode():
        held = hold(lent().fill_(1))
    lent().fill_(2)
    assert (read(held) == 1).all()


def test_memory_that_a_graph_saved_is_left_alone():
    scale = torch.ones((), requires_grad=True)
    total = (scale * lent().fill_(1)).sum()
    lent().fill_(2)
    assert torch.autograd.grad(total, scale)[0] == SHAPE[0] * SHAPE[1]


@pytest.mark.parametrize("move", [torch.Tensor.share_memory_, lambda x: x.resize_(8, 1024)])
def test_memory_that_was_shared_or_grown_is_not_used_again(move):
    address = move(lent()).data_ptr()
    assert lent().data_ptr() != address


@pytest.mark.parametrize(("shape", "dtype"), [((5, 1024), torch.float32), (SHAPE, torch.float64)])
def test_memory_of_another_form_is_dropped(shape, dtype):
    lent()
    found = lent(shape, dtype)
    assert (found.shape, found.dtype, len(recycling._recent["test"])) == (shape, dtype, 1)


def test_memory_is_released_after_a_while(monkeypatch):
    monkeypatch.setattr(recycling, "_KEPT_FOR", 0)
    result = lent().fill_(1)
    recycling._timer.join()
    assert not recycling._recent
    assert (result == 1).all()


@pytest.mark.parametrize(
    "quantity",
    [camber.SampleGradients(), camber.SampleGradients([3, 1]), camber.DiagGGN(per_sample=True)],
    ids=["gradients", "chosen gradients", "diagonals"],
)
def test_a_result_owes_nothing_to_what_its_memory_held(quantity):
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))
    model.unused = nn.Parameter(torch.ones(2))
    batch = torch.randn(8, 4), torch.randint(3, (8,))

    def collected():
        return camber.collect(camber.Objective(model, nn.CrossEntropyLoss(), batch), quantity)

    first = collected()
    addresses = {name: rows.fill_(torch.nan).data_ptr() for name, rows in collected().items()}
    for name, rows in collected().items():
        assert rows.data_ptr() == addresses[name]
        assert_near(rows, first[name])


def test_a_result_that_takes_much_of_the_budget_is_not_kept():
    model, batch = nn.Linear(400, 30), (torch.randn(64, 400), torch.randn(64, 30))
    for memory, kept in ((30_000_000, 2), (20_000_000, 0)):
        objective = camber.Objective(model, nn.MSELoss(), batch, memory=memory)
        camber.collect(objective, camber.SampleGradients())
        assert len(recycling._recent) == kept


def test_a_loop_over_layers_keeps_a_quarter_of_the_budget_at_most():
    model = nn.Sequential(*(nn.Linear(100, 100, bias=False) for _ in range(12)))
    batch, memory, each = (torch.randn(16, 100), torch.randn(16, 100)), 6_000_000, 640_000
    for weight in model.parameters():
        objective = camber.Objective(model, nn.MSELoss(), batch, params=[weight], memory=memory)
        camber.collect(objective, camber.SampleGradients())
        kept = sum(block.memory.nbytes for blocks in recycling._recent.values() for block in blocks)
        assert each <= kept <= memory // 4
    assert [name for _, name in recycling._recent] == ["10.weight", "11.weight"]
