"""The nodes that a GPU puts into a graph, each against the same layer as a CPU runs it."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import camber
from tests.capture.gpu_kernels import aten, on_the_cpu
from tests.reference import Net, Problem, assert_near, by_products, flat


@pytest.fixture(autouse=True, scope="module")
def _kernels():
    with on_the_cpu():
        yield


def lstm(layer, x):
    h = c = x.new_zeros(len(x), 2)
    for step in x.unbind(1):
        gates = step @ layer.weight_ih_l0.T, h @ layer.weight_hh_l0.T
        h, c, _ = aten._thnn_fused_lstm_cell(*gates, c, layer.bias_ih_l0, layer.bias_hh_l0)
    return h


def gru(layer, x):
    h = x.new_zeros(len(x), 2)
    for step in x.unbind(1):
        gates = step @ layer.weight_ih_l0.T, h @ layer.weight_hh_l0.T
        h, _ = aten._thnn_fused_gru_cell(*gates, h, layer.bias_ih_l0, layer.bias_hh_l0)
    return h


def batch_norm(layer, x):
    tensors = layer.weight, layer.bias, layer.running_mean, layer.running_var
    return aten.cudnn_batch_norm(x, *tensors, layer.training, 0.1, layer.eps)[0][:, -1]


def rms_norm(layer, x):
    return aten._fused_rms_norm(x, [2], layer.weight, layer.eps)[0][:, -1]


def plain(layer, x):
    if isinstance(layer, nn.RMSNorm):  # its CPU kernel is replaced here
        return (x / (x.square().mean(-1, keepdim=True) + layer.eps).sqrt() * layer.weight)[:, -1]
    return (layer(x)[0] if isinstance(layer, nn.RNNBase) else layer(x))[:, -1]


LAYERS = {
    lstm: lambda: nn.LSTM(2, 2, batch_first=True),
    gru: lambda: nn.GRU(2, 2, batch_first=True),
    batch_norm: lambda: nn.BatchNorm1d(3),
    rms_norm: lambda: nn.RMSNorm(2, eps=0.1),
}


def problems(fused, inputs=lambda self, x: self.first(x)):
    def run(self, x):
        return self.head(self.way(self.layer, inputs(self, x)).tanh() * x[:, 0])

    parts = {"first": nn.Linear(2, 2), "layer": LAYERS[fused](), "head": nn.Linear(2, 3)}
    model = Net(run, prompt=torch.randn(1, 3, 2), **parts).double().eval()
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point():
            tensor.data += torch.rand_like(tensor)
    batch = torch.randn(5, 3, 2).double(), torch.randint(3, (5,))
    models = model, copy.deepcopy(model)
    models[0].way, models[1].way = fused, plain
    return [Problem(model, nn.CrossEntropyLoss(), batch) for model in models]


def compare(problem, reference):
    objective = problem.objective(2, 3)
    quantities = camber.SampleGradients(), camber.DiagGGN(), camber.DiagHessian()
    rows, ggn, hessian = camber.collect(objective, *quantities)
    assert_near(flat(rows, 1), reference.sample_gradients)
    assert_near(flat(ggn), reference.ggn.diagonal())
    assert_near(flat(hessian), reference.hessian.diagonal(), 1e-6)
    assert_near(by_products(camber.GGN(objective)), reference.ggn)
    assert_near(camber.Hessian(objective).to_dense(), reference.hessian, 1e-6)


@pytest.mark.parametrize("fused", LAYERS)
@pytest.mark.slow
def test_fast_rules(fused):
    problem, reference = problems(fused)
    compare(problem, reference)
    assert all(path.fast for path in camber.explain(problem.objective()).values())
    quantity = camber.KFLR(bias="joint")
    assert_near(*(camber.collect(p.objective(), quantity).to_dense() for p in (problem, reference)))


@pytest.mark.parametrize("fused", LAYERS)
@pytest.mark.slow
def test_an_input_that_all_samples_share(fused):
    compare(*problems(fused, lambda self, x: self.prompt))


def test_batch_norm_in_training_mode():
    found = []
    for problem in problems(batch_norm):
        problem.model.train()
        objective = problem.objective(coupled="approximate")
        variance = flat(camber.collect(objective, camber.Variance()))
        found.append((variance, camber.Hessian(objective).to_dense()))
    for pair in zip(*found, strict=True):
        assert_near(*pair)


def attend(kernel, query, key, value, bias, dropout=0.0):
    causal = bias is None
    if kernel is None:
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            options = {"is_causal": causal, "scale": 0.7}
            return F.scaled_dot_product_attention(query, key, value, bias, **options)
    masking = () if kernel == "flash" else (bias, True)
    function = getattr(aten, f"_scaled_dot_product_{kernel}_attention")
    return function(query, key, value, *masking, dropout, causal, scale=0.7)[0]


@pytest.mark.parametrize(
    ("kernel", "mask"),
    [
        *(("efficient", mask) for mask in ("causal", "fixed", "learned")),
        *(("cudnn", mask) for mask in ("causal", "fixed")),
        ("flash", "causal"),
    ],
)
def test_fused_attention_in_a_computed_loss(kernel, mask, device):
    if device.type != "cpu":
        pytest.skip("the true kernels take no float64; tests/objective/test_kernels.py has them")
    *inputs, bias = (x.clone().requires_grad_() for x in torch.randn(4, 1, 2, 3, 3).double())
    leaves = [*inputs, bias] if mask == "learned" else inputs
    bias = {"causal": None, "fixed": bias.detach(), "learned": bias}[mask]
    losses = (attend(way, *inputs, bias).sin().sum() for way in (kernel, None))
    assert_near(*(camber.exact_hessian(loss, leaves) for loss in losses))
    with pytest.raises(camber.CamberError, match="dropout"):
        camber.exact_hessian(attend(kernel, *inputs, bias, 0.5).sin().sum(), leaves)
