"""The ways in which people call extended models, and what must stay as it was."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from camber import CamberError, CamberWarning
from camber.compat.backpack import (
    backpack,
    disable,
    extend,
    extend_with_access_unreduced_loss,
    extensions as ext,
)
from camber.compat.backpack.hessianfree.hvp import hessian_vector_product
from tests.compat.references import close, sample_gradients

X = torch.linspace(-2, 3, 15).sin().view(5, 3).double()
Y = torch.tensor([0, 2, 1, 1, 0])


def mlp():
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)).double()


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x):
        self.features = self.body[0](x)
        return torch.distributions.Categorical(logits=self.body(x))


def in_place(first, second):
    hidden = first(X).relu_()
    hidden = hidden.clone().add_(second(hidden))
    return hidden.square().sum(1)


SHARES = {
    "in a row": lambda a, b: F.cross_entropy(b(a(X).sin()), Y, reduction="none"),
    "features in the loss": lambda a, b: b(h := a(X)).sum(1).cos() + h.square().sum(1),
    "side by side": lambda a, b: (a(X) * b(X)).sum(1),
    "twice": lambda a, b: (a(X) - a(2 * X)).square().sum(1) + b(b(X)).sum(1).sin(),
    "children alone": lambda a, b: b[2](b[0](a.forward(X)).relu_()).sum(1).sin(),
    "in place": in_place,
}


@pytest.mark.parametrize("name", SHARES)
def test_several_models_and_calls(name):
    first, second = extend(mlp()), extend(mlp())
    with backpack(ext.BatchGrad()):
        (3 * SHARES[name](first, second).sum()).backward()
    shares = 3 * SHARES[name](first, second)
    for p in (*first.parameters(), *second.parameters()):
        close(p.grad_batch, sample_gradients(shares, p))


def test_an_output_that_is_no_tensor_and_an_inner_activation():
    model = extend(Policy())
    with backpack(ext.BatchGrad()):
        (model(X).log_prob(Y) + model.features.sum(1)).backward(X[:, 0])
    shares = (model(X).log_prob(Y) + model.features.sum(1)) * X[:, 0]
    for p in model.parameters():
        close(p.grad_batch, sample_gradients(shares, p))


@pytest.mark.slow
def test_the_output_of_a_hugging_face_model_keeps_its_type():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=5, n_positions=3, n_embd=4, n_layer=1, n_head=2)
    model, tokens = transformers.GPT2LMHeadModel(config).double().eval(), torch.randint(5, (4, 3))
    plain = type(model(tokens))
    output = extend(model)(tokens)
    assert type(output) is plain
    assert output.logits is output["logits"]
    with backpack(ext.BatchGrad()):
        output.logits.sin().sum().backward()
    weight = model.lm_head.weight
    close(weight.grad_batch, sample_gradients(model(tokens).logits.sin().sum((1, 2)), weight))


def test_the_states_of_a_recurrent_layer():
    rnn, x = extend(nn.GRU(3, 2, 2).double()), torch.stack([X, X.cos()])

    def shares():
        output, state = rnn(x)
        return output.sum((0, 2)).sin() + state.square().sum((0, 2))

    with backpack(ext.BatchGrad()):
        shares().sum().backward()
    for p in rnn.parameters():
        close(p.grad_batch, sample_gradients(shares(), p))


def test_ordinary_passes_are_unaffected():
    plain = nn.Sequential(nn.Embedding(3, 3, sparse=True), nn.Dropout(), nn.BatchNorm1d(3))
    extended, outcomes = extend(extend(copy.deepcopy(plain))), []
    for model in (plain, extended):
        torch.manual_seed(0)
        output = model(Y)
        output.square().sum().backward()
        gradients = [p.grad for p in model.parameters()]
        outcomes.append([output, *gradients, *model.state_dict().values(), torch.rand(1)])
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)
    assert not any(vars(p) for p in extended.parameters())
    close(
        torch.func.vmap(torch.func.grad(lambda x: extend(nn.Tanh())(x).sum()))(X), 1 - X.tanh() ** 2
    )


def test_results_are_overwritten_and_gradients_accumulate():
    model, calls = extend(mlp()), []
    model[0].bias.requires_grad_(False)
    weight = model[0].weight
    weight.register_hook(calls.append)
    loss = extend(nn.CrossEntropyLoss())(model(X), Y)
    with backpack(ext.BatchGrad(), ext.DiagHessian(), retain_graph=True):
        loss.backward(retain_graph=True)
        with backpack(ext.Variance()):
            (2 * loss).backward(retain_graph=True)
        close(3 * weight.grad_batch.sum(0), weight.grad)
        close(weight.variance, 4 * weight.grad_batch.var(0, correction=0))
        gradient = torch.autograd.grad(5 * loss, weight)[0]
        close(weight.grad_batch.sum(0), gradient)
        with pytest.raises(CamberError, match="retain_graph"):
            loss.backward()
    assert len(calls) == 3
    assert not hasattr(model[0].bias, "grad_batch")


def test_retained_gradients_are_those_of_the_one_pass():
    model, kept = extend(mlp()), []
    model[1].register_forward_hook(lambda module, args, output: kept.append(output))
    kept.append(model(X))
    loss = extend(nn.MSELoss())(kept[-1], X)
    expected = torch.autograd.grad(loss, kept, retain_graph=True)
    for tensor in kept:
        tensor.retain_grad()
    with backpack(ext.BatchGrad(), ext.DiagHessian()):
        loss.backward()
    for tensor, gradient in zip(kept, expected, strict=True):
        close(tensor.grad, gradient)


def test_draws_follow_the_global_seed():
    model, loss, found = extend(mlp()), extend(nn.CrossEntropyLoss()), []
    for seed in (0, 1, 0):
        torch.manual_seed(seed)
        with backpack(ext.DiagGGNMC(2)):
            loss(model(X), Y).backward()
        found.append(model[0].weight.diag_ggn_mc)
    assert torch.equal(found[0], found[2])
    assert not torch.equal(found[0], found[1])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_extended_on_their_own(duplicate):
    model = extend(mlp())
    with backpack(ext.HMP()):
        model(X).square().sum().backward()
    twin = duplicate(model)
    with backpack(ext.BatchGrad()):
        twin(X).sum().backward()
    close(twin[2].bias.grad_batch, torch.ones(5, 3).double())
    assert not hasattr(model[2].bias, "grad_batch")
    close(model[2].bias.hmp(X), 10 * X)


@pytest.mark.parametrize("extension", [None, ext.BatchGrad, ext.KFRA, ext.DiagHessian, ext.PCHMP])
@pytest.mark.slow
def test_no_graph_outlives_its_use(extension):
    model, loss, x = extend(mlp()), extend(nn.CrossEntropyLoss()), X.clone()
    memory, weight = weakref.ref(x.untyped_storage()), weakref.ref(model[0].weight)
    loss(model(x), Y)  # never differentiated
    value = loss(model(x), Y)
    with backpack(*([extension()] if extension else [])):
        value.backward()
    del x
    gc.collect()
    assert (memory() is None) == (extension is not ext.PCHMP)
    del model, value
    gc.collect()
    assert memory() is None
    assert weight() is None


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_an_interrupted_forward_pass_leaves_nothing(error):
    def interrupt(*args):
        raise error

    model = extend(mlp())
    with model[1].register_forward_pre_hook(interrupt), pytest.raises(error):
        model(X)
    with backpack(ext.BatchL2Grad()):
        model(X).sum().backward()
    close(model[2].bias.batch_l2, torch.full((5,), 3.0).double())


def disabled(model):
    with disable():
        return model(X).sum()


def reentrant(model):
    return checkpoint(model, X.clone().requires_grad_(), use_reentrant=True).sum()


@pytest.mark.parametrize(
    ("extension", "value", "message"),
    [
        (ext.BatchGrad(), disabled, "disable"),
        (ext.BatchGrad(), lambda m: disabled(m) + m(X).sum(), "disable"),
        (ext.BatchGrad(), lambda m: (m(X) @ m[0].weight).sum(), "inside the forward"),
        (ext.BatchGrad(), lambda m: m(X).sum() + m(X[:3]).sum(), "same number"),
        (ext.BatchGrad([5]), lambda m: m(X).sum(), "has 5 samples"),
        (ext.BatchGrad(), reentrant, "checkpointing"),
        (ext.KFAC(), lambda m: F.cross_entropy(m(X), Y), "extended loss"),
        (ext.KFAC(), lambda m: extend(nn.MSELoss())(z := m(X), X) + z.sum(), "extended loss"),
        (ext.KFAC(), lambda m: extend(nn.MSELoss())(m(X), m(-X)), "first argument"),
        (ext.DiagHessian(), lambda m: extend(nn.MSELoss())(m(X), X).sqrt(), "not linear"),
        (ext.SqrtGGNExact(), lambda m: -extend(nn.MSELoss())(m(X), X), "not convex"),
        (ext.KFRA(), lambda m: extend(nn.MSELoss())(m(m(X)), X), "chain"),
    ],
)
def test_refusals(extension, value, message):
    model = extend(mlp())
    with pytest.raises(CamberError, match=message), backpack(extension):
        value(model).backward()
    F.cross_entropy(model(X), Y).backward()
    assert not any(vars(p) for p in model.parameters())


def test_bad_arguments():
    with pytest.raises(ValueError, match="instance"):
        backpack(ext.BatchGrad)
    with pytest.raises(ValueError, match="modify"):
        ext.PCHMP(modify="square")
    with pytest.raises(ValueError, match="GGN alone"):
        ext.HBP("hessian", "exact", "sqrt", "E[J^T E(H) J]")
    with pytest.warns(CamberWarning, match="extend"), backpack(ext.BatchGrad()):
        mlp()(X).sum().backward()


def test_a_hessian_product_can_be_differentiated():
    x = X.clone().requires_grad_()
    (product,) = hessian_vector_product(x.pow(4).sum(), [x], [X], detach=False)
    close(torch.autograd.grad(product.sum(), x)[0], 24 * X**2)


def test_a_product_refuses_changed_parameters():
    model = extend(mlp())
    with backpack(ext.HMP()):
        model(X).square().sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    with pytest.raises(CamberError, match="written to since"):
        model[0].bias.hmp(X)


class Problem:
    """What a DeepOBS test problem offers."""

    loss_function = nn.CrossEntropyLoss

    def __init__(self, l2_reg=0.0):
        self.net = mlp()
        self.regularization_groups = {l2_reg: list(self.net.parameters())}

    def get_batch_loss_and_accuracy_func(
        self, reduction="mean", add_regularization_if_available=True
    ):
        def run():
            loss = self.loss_function(reduction=reduction)(self.net(X), Y)
            return (loss + torch.tensor(0.0) if add_regularization_if_available else loss), 0.0

        return run

    def get_batch_loss_and_accuracy(self):
        return self.get_batch_loss_and_accuracy_func()()


@pytest.mark.parametrize("detach", [False, True])
def test_unreduced_loss(detach):
    problem = extend_with_access_unreduced_loss(Problem(), detach=detach)
    module = extend_with_access_unreduced_loss(nn.CrossEntropyLoss(), detach=detach)
    for loss in (problem.get_batch_loss_and_accuracy()[0], module(problem.net(X), Y)):
        close(loss._unreduced_loss, F.cross_entropy(problem.net(X), Y, reduction="none").detach())
        assert loss._unreduced_loss.requires_grad != detach
        with backpack(ext.DiagGGNExact()):
            loss.backward()
        p = problem.net(X).softmax(1).detach()
        close(problem.net[2].bias.diag_ggn_exact, (p * (1 - p)).mean(0))
    with pytest.raises(CamberError, match="L2"):
        extend_with_access_unreduced_loss(Problem(0.1))
