"""Models that would mislead a shortcut: tiny couplings, writes in the forward pass, and hooks."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import camber
from camber import CamberError, Objective
from camber.hbp import backward_hessian, curvature
from tests.hbp import references as ref
from tests.hbp.references import close

AVERAGED = {"average_input": "outer", "average_params": "outer"}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def around(middle):
    model = nn.Sequential(nn.Linear(2, 3), middle, nn.Tanh(), nn.Linear(3, 3))
    return model.double(), torch.randn(4, 2).double()


def classifier(model, x, **options):
    return Objective(model, nn.CrossEntropyLoss(), (x, ref.cross_entropy()[0]), **options)


def in_order(model, blocks):
    return torch.block_diag(*(blocks[name] for name, _ in model.named_parameters()))


def operators(options):
    (model, x), (y, _) = ref.mlp(), ref.cross_entropy()
    whole = curvature(classifier(model, x), split=2, **options)
    step = backward_hessian(nn.Sequential(*model, nn.CrossEntropyLoss()), x, target=y, **options)
    return [whole, whole.T, whole.blocks["2.bias"], step.input, step.params["0.weight"]]


@pytest.mark.parametrize("options", [{}, AVERAGED])
@pytest.mark.slow
def test_products_are_differentiable_in_the_vector_and_in_scalars(options):
    for H in operators(options):
        dense, scale = H.to_dense(), torch.tensor(3.0, dtype=torch.float64, requires_grad=True)
        d = torch.randn(len(dense), dtype=torch.float64, requires_grad=True)
        in_d, in_scale = torch.autograd.grad(d @ (scale * H @ d), [d, scale], create_graph=True)
        close(in_d, 6 * dense @ d)
        close(in_scale, d @ dense @ d)
        close(torch.autograd.grad(in_d[0], d)[0], 6 * dense[0])


def test_a_vector_that_is_not_finite_is_refused():
    for H in operators({}):
        with pytest.raises(CamberError, match="NaN"):
            H @ torch.full(H.shape[:1], torch.nan)


@pytest.mark.parametrize(("rows", "split"), [(10, 3), (10, 4), (6, 4), (3, 5)])
@pytest.mark.parametrize("options", [{}, AVERAGED])
def test_sub_blocks_have_the_rows_of_torch_chunk(rows, split, options):
    objective = classifier(nn.Linear(2, rows, bias=False), torch.randn(4, 2))
    expected = [chunk.numel() for chunk in objective.model.weight.chunk(split)]
    assert curvature(objective, split=split, **options).runs == expected
    assert camber.GGN(objective).block_diagonal(split).runs == expected


@pytest.mark.parametrize("scale", [1e-3, 1e-30])
def test_averages_refuse_any_coupling_of_the_samples(scale):
    model, x = around(Function(lambda h: h + scale * h.mean(0)))
    with pytest.raises(CamberError, match="mixes"):
        curvature(classifier(model, x), **AVERAGED)
    with pytest.raises(CamberError, match="mixes"):
        camber.collect(classifier(model, x), camber.KFRA())


def test_averages_refuse_a_loss_with_a_tiny_coupling():
    def loss(output, target):
        return F.mse_loss(output, target) + 1e-20 * output.mean(0).square().sum()

    x = torch.randn(4, 3).double()
    with pytest.raises(CamberError, match="mixes"):
        backward_hessian(loss, x, target=x, **AVERAGED)


@pytest.mark.parametrize(
    "function",
    [
        lambda h: torch.cat([1e9 * h[:, :1].sin(), 1e-9 * h[:, 1:].softmax(1)], 1),
        lambda h: torch.cat([1e9 * h[:, :1], 1e-9 * h[:, 1:].square()], 1),
        lambda h: torch.cat([1e9 * h[:, :1].relu(), 1e-9 * h[:, 1:].cumsum(1)], 1),
    ],
)
@pytest.mark.parametrize("average", [None, "outer", "mean"])
def test_small_features_are_accurate_beside_large_ones(function, average):
    x, gradient = torch.randn(4, 3).double(), torch.randn(4, 3).double()
    hessian = torch.eye(3 if average else 12).double()
    K = ref.jacobian(function, x).reshape(12, 12)
    residual = ref.square(lambda h: (function(h) * gradient).sum(), x)
    if average:
        K, residual = ref.sample_blocks(K, 4), ref.sample_blocks(residual, 4).sum(0)
    expected = ref.averaged(K if average else K[None], hessian, average)
    for mode, matrix in {"zero": expected, "exact": expected + residual}.items():
        options = {"output_gradient": gradient, "residual": mode, "average_input": average}
        found = backward_hessian(function, x, hessian, **options).input.to_dense()
        torch.testing.assert_close(found, matrix, rtol=1e-9, atol=0)


def test_a_residual_that_is_only_nearly_elementwise_is_not_clipped():
    x = torch.randn(2, 3).double()
    with pytest.raises(CamberError, match="not elementwise"):
        backward_hessian(
            lambda h: h.square() + 1e-20 * h.softmax(1),
            x,
            torch.eye(6),
            output_gradient=x,
            residual="clip",
        )


def test_an_uncommon_activation_is_recognised_as_elementwise():
    (model, x), (_, loss) = around(Function(lambda h: h.erf() * h.cos())), ref.cross_entropy()
    for average in (None, "mean"):
        Q = curvature(
            classifier(model, x), residual="abs", average_input=average, average_params=average
        )
        close(Q, in_order(model, ref.recursion(model, x, loss, "abs", average, average)[1]))


def test_a_backward_that_is_singular_at_a_zero_cotangent():
    (model, x), (_, loss) = around(Function(lambda h: h.logcumsumexp(1))), ref.cross_entropy()
    close(
        curvature(classifier(model, x), residual="zero"),
        in_order(model, ref.ggn_blocks(model, x, loss)),
    )


@pytest.mark.parametrize("options", [{}, AVERAGED])
def test_a_forward_pass_that_writes_to_a_weight_and_a_buffer(options):
    def halve(module, args):
        module.weight.data.mul_(0.5)
        module.calls += 1

    (model, x), (_, loss) = around(nn.Identity()), ref.cross_entropy()
    written = copy.deepcopy(model)
    written[3].weight.data.mul_(0.5)
    model[3].register_buffer("calls", torch.zeros(()))
    model[3].register_forward_pre_hook(halve)
    before = copy.deepcopy(model.state_dict())
    blocks = ref.recursion(written, x, loss, "exact", *options.values())[1]
    close(curvature(classifier(model, x), **options), in_order(model, blocks))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_write_of_the_same_values_is_named():
    model, x = around(nn.Identity())
    step = backward_hessian(model, x, torch.eye(12), residual="zero")
    model.load_state_dict(model.state_dict())
    with pytest.raises(CamberError, match="written"):
        step.input.to_dense()


def test_blocks_of_two_different_models_are_never_mixed():
    model, x = around(nn.LayerNorm(3))
    Q = curvature(classifier(model, x), residual="zero", **AVERAGED)
    model[1].eps = 1.0
    with pytest.raises(CamberError, match="changed"):
        Q.to_dense()


def test_a_global_hook_that_changes_a_layers_output():
    (model, x), (_, loss) = around(nn.Identity()), ref.cross_entropy()
    twin = nn.Sequential(model[0], nn.Sigmoid(), *model[2:])
    expected = ref.hessian_blocks(twin, x, loss)["0.weight"]
    with nn.modules.module.register_module_forward_hook(
        lambda module, args, output: output.sigmoid() if module is model[0] else None
    ):
        close(curvature(classifier(model, x)).blocks["0.weight"], expected)


def test_a_convolution_that_normalises_its_weight():
    class Normalised(nn.Conv1d):
        def _conv_forward(self, input, weight, bias):
            return F.conv1d(input, weight / weight.norm(), bias)

    model, x = nn.Sequential(Normalised(1, 3, 2), nn.Flatten()).double(), torch.randn(4, 1, 2)
    blocks = ref.hessian_blocks(model, x.double(), ref.cross_entropy()[1])
    close(curvature(classifier(model, x.double())), in_order(model, blocks))


def test_a_parameters_gradient_hook_does_not_enter():
    (model, x), (y, loss) = around(nn.Identity()), ref.cross_entropy()
    expected = ref.hessian_blocks(model, x, loss)["0.weight"]
    model[0].weight.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
    close(curvature(classifier(model, x)).blocks["0.weight"], expected)
    step = backward_hessian(nn.Sequential(model, nn.CrossEntropyLoss()), x, target=y)
    close(step.params["0.0.weight"], expected)


@pytest.mark.parametrize("residual", ["exact", "zero"])
def test_a_hook_that_clips_is_refused(residual):
    def clipping(h):
        inner = 2 * h
        inner.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
        return inner.sin()

    (model, x), (y, _) = around(Function(clipping)), ref.cross_entropy()
    with pytest.raises(CamberError, match="hook"):
        curvature(classifier(model, x), residual=residual).to_dense()
    whole = nn.Sequential(*model, nn.CrossEntropyLoss())
    with pytest.raises(CamberError, match="hook"):
        backward_hessian(whole, x, target=y, residual=residual).input.to_dense()


@pytest.mark.parametrize("layer", [0, 2, 3])
@pytest.mark.parametrize("options", [{}, AVERAGED])
@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
def test_a_module_hook_that_only_watches_changes_nothing(layer, options):
    (model, x), (_, loss) = around(nn.Identity()), ref.cross_entropy()
    blocks = ref.recursion(model, x, loss, "exact", *options.values())[1]
    model[layer].register_full_backward_hook(lambda module, inputs, outputs: None)
    close(curvature(classifier(model, x), **options), in_order(model, blocks))


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
def test_a_hook_that_scales_a_layers_gradients_enters_its_factors():
    model, x = around(nn.Identity())
    plain = curvature(classifier(model, x), residual="zero", **AVERAGED).to_dense()
    model[3].register_backward_hook(
        lambda module, inputs, outputs: tuple(g if g is None else 2 * g for g in inputs)
    )
    close(curvature(classifier(model, x), residual="zero", **AVERAGED), 4 * plain)


def test_a_hook_on_a_sequential_that_holds_the_loss_is_refused():
    (model, x), (y, _) = around(nn.Identity()), ref.cross_entropy()
    model.append(nn.CrossEntropyLoss()).register_forward_pre_hook(lambda _, args: 2 * args[0])
    with pytest.raises(CamberError, match="forward hooks"):
        backward_hessian(model, x, target=y)


def test_a_module_whose_input_is_a_parameter_that_is_not_chosen():
    class Prompted(nn.Module):
        def __init__(self):
            super().__init__()
            self.prompt, self.squash = nn.Parameter(torch.randn(2)), nn.Tanh()
            self.head = nn.Linear(2, 3)

        def forward(self, x):
            return self.head(x + self.squash(self.prompt))

    model, x = Prompted().double(), torch.randn(4, 2).double()
    expected = ref.hessian_blocks(model, x, ref.cross_entropy()[1])["head.weight"]
    close(curvature(classifier(model, x, params="head.weight")), expected)


def test_two_heads_of_very_different_scales():
    def loss(output, target):
        return 1e-9 * F.cross_entropy(output[:, :3], target) + 1e6 * output[:, 3].square().mean()

    model, x, (y, _) = nn.Linear(2, 4).double(), torch.randn(4, 2).double(), ref.cross_entropy()
    expected = ref.hessian_blocks(model, x, lambda output: loss(output, y))["bias"]
    for options in ({}, AVERAGED):
        found = curvature(Objective(model, loss, (x, y)), **options).blocks["bias"].to_dense()
        torch.testing.assert_close(found, expected, rtol=1e-9, atol=0)


def test_a_parameter_that_only_the_loss_reads_is_refused():
    model, x = around(nn.Identity())
    model.scale = nn.Parameter(torch.ones((), dtype=torch.float64))
    objective = Objective(
        model, lambda z, t: F.mse_loss(model.scale * z, t), (x, model(x).detach())
    )
    with pytest.raises(CamberError, match="reads parameters"):
        curvature(objective)


def test_kfra_refuses_padding_that_reaches_the_model_as_an_argument():
    class Masked(nn.Linear):
        def forward(self, x, attention_mask):
            return (super().forward(x) * attention_mask[..., None]).sum(1)

    batch = torch.randn(4, 2, 2), torch.ones(4, 2).tril(), ref.cross_entropy()[0]
    objective = Objective(
        Masked(2, 3), F.cross_entropy, batch, forward=lambda model, b: (model(*b[:2]), b[2])
    )
    with pytest.raises(CamberError, match="padding"):
        camber.collect(objective, camber.KFRA())
