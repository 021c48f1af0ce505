"""`SampleGram` joins small batches before it pairs them."""

import torch
from hypothesis import given, settings, strategies as st
from torch import nn

import camber
from tests.reference import Net, assert_near, classification, flat, mlp


def products_in(call):
    class Counter(torch.overrides.TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.count += function in (torch.einsum, torch.Tensor.matmul)
            return function(*args, **(kwargs or {}))

    with Counter() as counter:
        call()
    return counter.count


def test_the_number_of_products_is_linear_in_the_batches():
    def products(count):
        x, y = classification(count)
        data = list(zip(x.split(1), y.split(1), strict=True))
        objective = camber.Objective(mlp(), nn.CrossEntropyLoss(), data)
        return products_in(lambda: camber.collect(objective, camber.SampleGram()))

    assert 0 < products(24) <= 3 * products(8)


@settings(max_examples=12)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=5), st.sampled_from([4e3, 3e4, 1e8]))
def test_batches_of_unequal_lengths_that_use_different_parameters(lengths, memory):
    def run(self, tokens):
        hidden = self.mix(self.table(tokens)).tanh()
        return (self.odd if tokens.shape[1] % 2 else self.even)(hidden).sum(1)

    heads = {"odd": nn.Linear(12, 3), "even": nn.Linear(12, 3)}
    model = Net(run, table=nn.Embedding(7, 12), mix=nn.Linear(12, 12), **heads).double()
    data = [(torch.randint(7, (2, length)), torch.randint(3, (2,))) for length in lengths]
    loss = nn.CrossEntropyLoss()
    rows = flat(camber.collect(camber.Objective(model, loss, data), camber.SampleGradients()), 1)
    objective = camber.Objective(model, loss, data, memory=memory * max(lengths))
    assert_near(camber.collect(objective, camber.SampleGram()), rows @ rows.T)
