"""What each private name of PyTorch that camber uses does. The last tests keep this list whole."""

import ast
import importlib
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import camber
from camber.autograd import fsdp, graph, hooks, interception, modules, tensors
from camber.autograd.custom_functions import check_existing_functions
from camber.autograd.dispatch import Observer, observing, unobserved
from camber.autograd.eager import eager
from camber.autograd.replacements import decompositions, overrides
from camber.autograd.replacements.grouped import grouped_product

TESTED = set()


def uses(names):
    TESTED.update(names.split())
    return lambda test: test


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, cotangent):
        return 2 * ctx.saved_tensors[0] * cotangent


class Calls(Observer):
    def __init__(self, function):
        self.all = []
        with observing([self]):
            function()

    def before(self, call):
        self.all.append(call)
        torch.zeros(1)  # An observer's own operations are not observed.


@uses("_forward_cls")
def test_a_node_tells_its_operation_and_its_custom_function():
    x = leaf(3)
    assert graph.python_function(Square.apply(x).grad_fn) is Square
    assert graph.kind(Square.apply(x).grad_fn) == "Square (custom)"
    assert graph.kind(x.tanh().grad_fn) == "Tanh"
    assert not graph.is_custom(x.tanh().grad_fn)
    assert set(graph.leaf_nodes(graph.walk(x.tanh()))) == {id(x)}


@uses("_functions")
def test_the_function_that_carries_module_hooks_passes_cotangents_through():
    layer, x = nn.Identity(), leaf(3)
    layer.register_full_backward_hook(lambda *args: None)
    node, cotangent = layer(x).grad_fn, torch.randn_like(x)
    assert graph.python_function(node)
    assert not graph.is_custom(node)
    assert torch.equal(graph.run_node(node, cotangent)[0], cotangent)


@uses("_input_metadata")
def test_a_node_describes_the_outputs_of_its_forward_operation():
    parts = leaf(5, 2).float().split(3)
    found = [(tuple(x.shape), x.dtype, x.device) for x in graph.outputs(parts[0].grad_fn)]
    assert found == [(x.shape, x.dtype, x.device) for x in parts]


@uses("_sequence_nr")
def test_nodes_are_numbered_as_they_are_made():
    first, second = leaf(2).sin(), leaf(2).cos()
    assert graph.creation_order(first.grad_fn) < graph.creation_order(second.grad_fn)


def test_a_node_can_be_called_and_does_not_sum_over_broadcast_axes():
    x, y, cotangent = leaf(2, 3), leaf(3), leaf(2, 3).detach()
    assert torch.equal(graph.run_node((x * y).grad_fn, cotangent)[1], cotangent * x)
    assert torch.equal(graph.run_node(y.norm(0).grad_fn, y[0].detach())[0], torch.zeros_like(y))


def backward_node(output, x):
    return torch.autograd.grad(output.sin().sum(), x, create_graph=True)[0].grad_fn


def saved_fields():
    """Yields a node's kind, a tensor or the node, and the values that it must have saved."""
    x, y, w, b, m = leaf(2, 4), leaf(2, 4), leaf(4), leaf(4), leaf(4, 4)
    index, mask, images = torch.tensor([1, 0]), x > 0, leaf(2, 4, 5)
    yield "Add", torch.add(x, y, alpha=-2), {"alpha": -2}
    yield "Sub", torch.sub(x, y, alpha=3), {"alpha": 3}
    yield "Mul", x * y, {"self": x, "other": y}
    yield "Div", x / y, {"self": x, "other": y}
    yield "Div", x.div(y, rounding_mode="floor"), {"rounding_mode": "floor"}
    yield "Where", torch.where(mask, x, y), {"condition": mask}
    yield "Mm", x @ m, {"self": x, "mat2": m}
    yield "Mv", x @ w, {"self": x}
    yield "Bmm", images.mT.bmm(images), {"self": images.mT, "mat2": images}
    yield "Addmm", b.addmm(x, m, beta=2, alpha=3), {"mat1": x, "mat2": m, "beta": 2, "alpha": 3}
    yield "Addmv", b.addmv(m, w, beta=2, alpha=3), {"mat": m, "beta": 2, "alpha": 3}
    yield "PreluKernel", F.prelu(x, w), {"self": x}
    yield "Slice", m[:, -3:-1:2], {"dim": 1, "start": -3, "end": -1, "step": 2}
    yield "Select", m.select(-1, -2), {"dim": -1, "index": -2}
    yield "Unbind", m.unbind(-1)[0], {"dim": -1}
    yield "Transpose", images.transpose(-1, 0), {"dim0": -1, "dim1": 0}
    yield "Permute", images.permute(-1, 0, 1), {"dims": (-1, 0, 1)}
    yield "Split", m.split(3, -1)[0], {"split_size": 3, "dim": -1}
    yield "SplitWithSizes", m.split([1, 3], 1)[0], {"split_sizes": (1, 3), "dim": 1}
    yield "Index", m[:, index], {"indices": (None, index)}
    yield "IndexSelect", m.index_select(-1, index), {"dim": -1, "index": index}
    yield "Logcumsumexp", x.logcumsumexp(-1), {"self": x, "dim": -1}
    yield "LogSoftmax", x.log_softmax(-1), {"result": x.log_softmax(-1), "dim": -1}
    yield "Embedding", F.embedding(index, m), {"indices": index, "padding_idx": -1}
    lookup = F.embedding(index, m, -2, scale_grad_by_freq=True)
    yield "Embedding", lookup, {"padding_idx": 2, "scale_grad_by_freq": True}
    settings = {"stride": (2,), "padding": (1,), "dilation": (3,), "groups": 2}
    output = F.conv_transpose1d(images, leaf(4, 1, 2), **settings)
    yield "Convolution", output, {"input": images, "transposed": True, **settings}
    g = leaf(2, 1)
    yield "WeightNormInterface", torch._weight_norm(x, g, 0), {"v": x, "g": g, "dim": 0}

    def statistics(rows, dim, **options):
        variance, mean = torch.var_mean(rows, dim, correction=0, **options)
        return mean, (variance + 0.1).rsqrt()

    output, (mean, scale) = F.layer_norm(x, [4], w, b, 0.1), statistics(x, 1, keepdim=True)
    fields = {"input": x, "weight": w, "normalized_shape": (4,)}
    yield "NativeLayerNorm", output, {**fields, "bias": b, "result1": mean, "result2": scale}
    fields |= {"grad_out": output.cos(), "mean": mean, "rstd": scale}
    yield "NativeLayerNormBackward", backward_node(output, x), fields
    output, (mean, scale) = F.group_norm(x, 2, w, b, 0.1), statistics(x.view(2, 2, 2), 2)
    yield "NativeGroupNorm", output, {"input": x, "result1": mean, "result2": scale}
    output, (mean, scale) = F.batch_norm(x, None, None, w, b, True, eps=0.1), statistics(x, 0)
    fields = {"input": x, "weight": w, "eps": 0.1}
    yield "NativeBatchNorm", output, {**fields, "training": True, "result1": mean, "result2": scale}
    fields |= {"grad_out": output.cos(), "train": True}
    yield "NativeBatchNormBackward", backward_node(output, x), fields
    running = {"running_mean": mean.detach(), "running_var": scale.detach()}
    yield "NativeBatchNorm", F.batch_norm(x, **running), {"training": False, **running}
    heads = {name: leaf(1, 2, 4, 4) for name in ("query", "key", "value")}
    options = {"attn_mask": m.detach(), "dropout_p": 0.0, "is_causal": False, "scale": 0.3}
    output = F.scaled_dot_product_attention(**heads, **options)
    yield "ScaledDotProductFlashAttentionForCpu", output, heads | options


def is_same(found, expected):
    if isinstance(expected, tuple):
        return len(found) == len(expected) and all(map(is_same, found, expected))
    return torch.allclose(found, expected) if torch.is_tensor(expected) else found == expected


@uses("_saved_")
def test_nodes_save_these_values_under_these_names():
    with torch.device("cpu"):
        cases = list(saved_fields())
    for kind, output, fields in cases:
        node = getattr(output, "grad_fn", output)
        assert graph.kind(node) == kind
        for name, expected in fields.items():
            assert is_same(graph.saved(node, name), expected), (kind, name)


ATTENTION = "query key value dropout_p is_causal scale"
BATCH_NORM = "input training epsilon running_mean running_var result1 result2"
GPU_FIELDS = {
    "CudnnBatchNorm": BATCH_NORM,
    "MiopenBatchNorm": BATCH_NORM,
    "CudnnBatchNormBackward": "input grad_output weight epsilon",
    "MiopenBatchNormBackward": "input grad_output weight epsilon",
    "FusedRmsNorm": "input result1",
    "ScaledDotProductFlashAttention": ATTENTION,
    "ScaledDotProductEfficientAttention": f"{ATTENTION} attn_bias",
    "ScaledDotProductCudnnAttention": f"{ATTENTION} attn_bias",
}


@pytest.mark.parametrize("kind", GPU_FIELDS)
def test_the_nodes_that_only_a_gpu_makes_have_their_fields(kind):
    node_class = getattr(torch._C._functions, f"{kind}Backward0")
    assert all(hasattr(node_class, f"_saved_{name}") for name in GPU_FIELDS[kind].split())


@uses("_raw _raw_saved_ _saved_tensors")
@pytest.mark.parametrize("square", [torch.square, Square.apply])
def test_a_graph_can_be_given_copies_of_what_it_saved(square):
    x = leaf(3)
    y, expected = square(x), 2 * x.detach()
    graph.copy_saved(graph.walk(y), lambda tensor: True)
    x.data.zero_()
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], expected)


@uses("_fwd_used_autocast")
def test_custom_bwd_reads_from_the_context_whether_to_autocast():
    seen = []

    class Mixed(Square):
        forward = staticmethod(torch.amp.custom_fwd(Square.forward, device_type="cpu"))

        @staticmethod
        @torch.amp.custom_bwd(device_type="cpu")
        def backward(ctx, cotangent):
            seen.append((cotangent.dtype, torch.is_autocast_enabled("cpu")))
            return Square.backward(ctx, cotangent)

    x = torch.randn(3, device="cpu", requires_grad=True)
    with torch.autocast("cpu"):
        y = Mixed.apply(x)
    check_existing_functions(graph.walk(y), [x])
    assert set(seen) == {(torch.float32, True), (torch.float64, False)}


@uses("_python_dispatch _push_on_torch_dispatch_stack _pop_torch_dispatch_stack _C")
def test_an_observer_sees_each_operation_and_only_while_it_observes():
    x = leaf(3)
    calls = Calls(lambda: x.detach().sin().sum().item())
    x.cos()
    names = [call.operation.name for call in calls.all]
    assert [name for name in names if name != "detach"] == ["sin", "sum", "_local_scalar_dense"]


@uses("_ops _schema _unsafe_view")
def test_a_schema_tells_of_arguments_views_writes_and_draws():
    x = torch.randn(2, 3)

    def only(function):
        (call,) = Calls(function).all
        return call

    add, cumsum = only(lambda: x.add_(x)), only(lambda: x.cumsum(1))
    assert (add.operation.name, add["alpha"], cumsum["dim"]) == ("add", 1, 1)
    assert [len(add.written()), len(cumsum.written())] == [1, 0]
    assert [add.operation.is_pointwise, cumsum.operation.is_pointwise] == [True, False]
    assert [only(x.normal_).draws(), add.draws()] == [True, False]
    for view in (x.t, lambda: torch.ops.aten._unsafe_view(x, [6]), lambda: x.unsafe_split(1)[0]):
        assert only(view).operation.is_view
        assert tensors.storage_id(view()) == tensors.storage_id(x)


@uses("_native_batch_norm_legit")
@pytest.mark.parametrize("norm", [torch.native_batch_norm, torch._native_batch_norm_legit])
@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_writes_to_its_statistics_in_training_only(norm, training):
    x, mean, variance = torch.randn(5, 2), torch.zeros(2), torch.ones(2)
    call = Calls(lambda: norm(x, None, None, mean, variance, training, 0.1, 1e-5)).all[0]
    assert len(call.written()) == 2 * training == 2 * bool(mean.any())


@uses("_should_skip_dynamo")
@pytest.mark.slow
def test_observing_does_not_import_the_compiler():
    code = """if True:
        import sys, torch
        from camber.autograd.dispatch import observing
        with observing([]):
            torch.ones(1)
        assert "torch._dynamo" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code], check=True)


@uses(
    "_checkpoint_without_reentrant_generator _checkpoint_without_reentrant_generator_impl "
    "_composable _dynamo"
)
@pytest.mark.parametrize("use_reentrant", [True, False])
@pytest.mark.slow
def test_checkpoints_and_compiled_functions_become_plain_calls(use_reentrant):
    composable = importlib.import_module("torch.distributed._composable.checkpoint_activation")
    runs, checkpoints, layer = [], [], nn.Tanh()
    layer.register_forward_pre_hook(lambda *args: runs.append(None))
    compiled = torch.compile(torch.sin, backend=lambda *args: pytest.fail("It was compiled."))
    with eager(lambda: nullcontext(checkpoints.append(None))):
        y = checkpoint(layer, compiled(leaf(3)), use_reentrant=use_reentrant)
        y = composable.checkpoint(layer)(y)
    y.sum().backward()
    assert len(runs) == len(checkpoints) == 2
    assert [*map(graph.kind, graph.walk(y))] == ["Tanh", "Tanh", "Sin", "AccumulateGrad"]


@uses("_DisableAutocast _DisableFuncTorch _DisableTorchDispatch")
def test_unobserved_operations_escape_modes_transforms_and_autocast():
    x, found = torch.ones(2, 2, device="cpu"), []

    def run(row=None):
        with unobserved():
            found.append(torch.rand_like(x) @ x)
        return row

    assert not Calls(run).all
    with torch.autocast("cpu"):
        torch.vmap(run)(x)  # It would refuse a random operation.
    assert found[1].dtype == torch.float32


@uses("_get_sequence_nr")
def test_the_next_node_has_the_next_creation_order():
    x, expected = leaf(2), graph.next_creation_order()
    assert graph.creation_order(x.sin().grad_fn) == expected


@uses("_enable_record_function _profiler_enabled")
def test_a_profiler_counts_an_observed_operation_once():
    x = torch.ones(2, 2)
    with torch.autograd.profiler.profile() as profile:
        Calls(lambda: x.mm(x).mm(x))
    assert [event.name for event in profile.function_events].count("aten::mm") == 2


@uses("_execution_engine _pytree")
@pytest.mark.parametrize(
    ("hook", "reads", "changes"),
    [
        (lambda g: None, False, False),
        (lambda g: torch.stack([g]).sum() and None, True, False),
        (lambda g: -g, True, True),
        (lambda g: g.neg_(), True, True),
    ],
)
def test_a_pass_that_starts_and_ends_at_a_tensor_runs_its_hooks(hook, reads, changes):
    y = leaf(3).sin()
    y.register_hook(lambda g: found if torch.is_tensor(found := hook(g)) and found.ndim else None)
    edge = get_gradient_edge(y)
    assert (hooks.has_tensor_hook(edge), hooks.changes_gradient(edge)) == (reads, changes)


@pytest.mark.parametrize("register", ["register_hook", "register_prehook"])
def test_a_handle_shows_the_other_hooks_of_its_node(register):
    node = leaf(3).sin().grad_fn
    assert not hooks.has_node_hook(node)
    getattr(node, register)(lambda *args: None)
    assert hooks.has_node_hook(node)


@uses("_current_graph_task_id")
def test_a_node_gives_all_its_gradients_within_a_pass_that_does_not_need_them():
    x, y, other, found = leaf(3), leaf(3), leaf(1), []
    node, rows, start = (x * y).grad_fn, torch.randn(2, 3).double(), 2 * other
    start.register_hook(lambda _: found.append(torch.vmap(lambda c: graph.run_node(node, c))(rows)))
    torch.autograd.grad(start, other)
    torch.testing.assert_close(found[0], (rows * y, rows * x))


@uses("_current_autograd_node _autograd _get_current_graph_task_keep_graph")
@pytest.mark.parametrize("keeps", [True, False])
def test_a_hook_can_ask_for_its_node_and_whether_the_graph_is_kept(keeps):
    y, seen = leaf().sin(), []

    def note(*args):
        seen.append((torch._C._current_autograd_node(), interception.pass_keeps_graph()))

    y.grad_fn.register_prehook(note)
    y.grad_fn.register_hook(note)
    y.backward(retain_graph=keeps)
    assert seen == [(y.grad_fn, keeps)] * 2


@uses("_engine_run_backward")
def test_every_backward_pass_goes_through_one_function():
    x, seen, run = leaf(), [], interception.backward_function()

    def note(roots, cotangents, keep_graph, create_graph, inputs, *rest, **options):
        seen.append((len(roots), keep_graph, create_graph, len(inputs), options["accumulate_grad"]))
        return run(roots, cotangents, keep_graph, create_graph, inputs, *rest, **options)

    with interception.running_backward_with(note):
        x.sin().backward(retain_graph=True)
        torch.autograd.grad(x.sin(), x, create_graph=True)
    x.sin().backward()
    assert seen == [(1, True, False, 0, True), (1, True, True, 1, False)]


@uses("_parameters _buffers")
def test_a_module_reads_its_parameters_and_buffers_from_two_tables():
    norm, weight, mean = nn.BatchNorm1d(2), nn.Parameter(torch.ones(2)), torch.ones(2)
    modules.own_parameters(norm)["weight"], modules.own_buffers(norm)["running_mean"] = weight, mean
    assert norm.weight is weight
    assert norm.running_mean is mean


@uses("_non_persistent_buffers_set")
def test_a_module_lists_the_buffers_that_it_does_not_save():
    norm = nn.BatchNorm1d(2)
    norm.register_buffer("table", torch.ones(2), persistent=False)
    assert set(modules.unsaved_buffers(norm)) == set(dict(norm.named_buffers())) - {
        *norm.state_dict()
    }
    assert modules.unsaved_buffers(norm)["table"] is norm.table


@uses("_forward_hooks _forward_pre_hooks _global_forward_hooks _global_forward_pre_hooks")
def test_each_kind_of_forward_hook_is_listed():
    layer, everywhere = nn.Tanh(), nn.modules.module
    for register in (
        layer.register_forward_hook,
        layer.register_forward_pre_hook,
        everywhere.register_module_forward_hook,
        everywhere.register_module_forward_pre_hook,
    ):
        with register(print) as handle:
            assert modules.forward_hooks(layer) == [handle.id]
    assert not modules.forward_hooks(layer)


@uses("_BatchNorm")
def test_all_batch_norms_and_no_other_norm_share_a_class():
    for norm in (nn.BatchNorm1d(2), nn.BatchNorm3d(2), nn.SyncBatchNorm(2), nn.LazyBatchNorm2d()):
        assert modules.uses_batch_statistics(norm)
    assert not modules.uses_batch_statistics(nn.InstanceNorm1d(2))


@uses("_backward_hooks")
def test_a_leaf_runs_the_hooks_that_are_in_its_table():
    x = leaf()
    x.register_hook(hook := lambda g: 2 * g)
    assert modules.gradient_hooks(x) == [hook]
    with modules.without_gradient_hooks([x]):
        assert torch.autograd.grad(x + 1, x)[0] == 1
    assert torch.autograd.grad(x + 1, x)[0] == 2


@uses("_lazy_seed_tracker")
def test_seeding_shows_even_with_the_same_seed():
    before = modules.last_seeding()
    torch.rand(1)
    assert modules.last_seeding() == before
    torch.manual_seed(torch.initial_seed())
    assert modules.last_seeding() != before


@uses("_are_functorch_transforms_active _current_level")
def test_transforms_and_forward_mode_show():
    seen = [overrides.is_transformed()]
    torch.func.grad(lambda x: seen.append(overrides.is_transformed()) or x)(torch.ones(()))
    with forward_ad.dual_level():
        seen.append(overrides.is_transformed())
    assert seen == [False, True, True]


def test_a_function_mode_is_told_of_attributes_and_of_dropped_arguments():
    x, weight = leaf(3), torch.rand(3)
    table = {overrides.READ_GRAD_FN: lambda x: 1, overrides.READ_REQUIRES_GRAD: lambda x: 2}
    with overrides.Overriding(table):
        assert (x.grad_fn, x.requires_grad) == (1, 2)
        loss = F.l1_loss(x, -x, weight=weight)
    assert loss == F.l1_loss(x, -x, weight=weight)


def test_a_function_mode_sees_inside_multi_head_attention():
    x, seen = torch.randn(3, 1, 2), []
    with overrides.Overriding({F.linear: lambda *args: seen.append(args) or F.linear(*args)}):
        nn.MultiheadAttention(2, 1)(x, x, x)
    assert len(seen) == 2


@uses("_weight_norm")
def test_weight_normalisation_calls_the_function_that_is_replaced():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(3, 2))
    with overrides.Overriding(overrides.for_order(1)):
        weight = layer.weight
    assert "WeightNormInterface" not in map(graph.kind, graph.walk(weight))
    assert torch.allclose(weight, layer.weight)


@uses("_scaled_dot_product_attention_math")
def test_plain_attention_has_the_value_of_the_fused_one():
    heads = leaf(3, 1, 2, 4, 4)
    for options in ({"attn_mask": torch.ones(4, 4).triu() > 0}, {"is_causal": True, "scale": 2}):
        expected = F.scaled_dot_product_attention(*heads, **options)
        assert torch.allclose(decompositions.attention(*heads, **options), expected)


@uses("_foreach_add_ _foreach_copy_ _foreach_mul _foreach_mul_ _foreach_norm")
@uses("_foreach_addcmul _foreach_addcmul_")
def test_the_kernels_for_lists_act_on_each_tensor():
    x, y = torch.tensor([2.0, -3.0]), torch.tensor([5.0, 7.0])
    assert torch.equal(tensors.mul_each([x], [y])[0], x * y)
    assert torch.equal(tensors.addcmul_each([x], [y], [y])[0], x + y * y)
    assert torch._foreach_norm([x], 1)[0] == 5
    for write, operands, expected in (
        (tensors.add_each_, [[y]], x + y),
        (tensors.copy_each_, [[y]], y),
        (tensors.mul_each_, [[y]], x * y),
        (tensors.addcmul_each_, [[y], [y]], x + y * y),
    ):
        write([target := x.clone()], *operands)
        assert torch.equal(target, expected)


@uses("_has_storage _storage_address _base")
def test_views_share_their_storage_and_know_their_base():
    x = torch.randn(4, 2)
    assert tensors.storage_id(x[1:].T.detach()) == tensors.storage_id(x)
    assert tensors.storage_id(x.clone()) != tensors.storage_id(x)
    assert tensors.storage_id(x.to_sparse()) is None
    assert tensors.view_base(x[1:].T) is tensors.view_base(x) is x


@uses("_version _unsafe_set_version_counter")
def test_a_write_raises_the_version_that_autograd_checks():
    x = leaf(3)
    y, (before,) = x.sin().sum(), tensors.versions([x])
    x.detach()[0].mul_(1)
    assert tensors.versions([x]) == [before + 1]
    tensors.set_version(x, before)
    y.backward()


@uses("_grouped_mm")
def test_the_grouped_product_has_the_value_of_its_kernel():
    rows, weights = torch.randn(6, 4, device="cpu"), torch.randn(3, 4, 8, device="cpu")
    ends = torch.tensor([2, 2, 6], dtype=torch.int32, device="cpu")
    expected = torch._grouped_mm(rows, weights, ends)
    assert torch.allclose(grouped_product(None, rows, weights, ends), expected, atol=1e-6)


@uses("_get_fsdp_state _fsdp_param_groups _fsdp_param_group _mp_policy _apply_to_tensors")
@pytest.mark.slow
def test_a_sharded_module_shows_its_policy_and_its_hooks_can_be_replaced(mesh):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, output_dtype=torch.float64)
    with torch.device("cpu"):
        layer = fully_shard(nn.Linear(2, 1, bias=False), mesh=mesh, mp_policy=policy)
        x, weight = torch.ones(1, 2), torch.ones(1, 2, dtype=torch.bfloat16, requires_grad=True)
    assert fsdp.policy_dtypes([layer]) == {id(layer.weight): torch.bfloat16}
    with fsdp.bypassed([layer], {id(layer.weight): weight}):
        output = layer(x)
    assert (output.item(), output.dtype) == (2, torch.float64)
    assert not any(map(graph.is_custom, graph.walk(output)))


SOURCE = Path(camber.__file__).parent
STANDARD_LIBRARY = {"_asdict", "_fields", "_getframe", "_make", "_replace"}


def trees(*, in_autograd):
    for path in sorted(SOURCE.rglob("*.py")):
        if (path.relative_to(SOURCE).parts[0] == "autograd") == in_autograd:
            yield path.relative_to(SOURCE), ast.parse(path.read_text(encoding="utf-8"))


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name.isidentifier() and name != "_"


def defined_in(tree):
    """The names of its functions and classes, and the attributes that it sets on `self`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield ast.unparse(node).removeprefix("self.")


def names_in(tree, *, all_strings):
    """What it reads from other objects than `self`, imports from PyTorch, or spells in a string."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            if ast.unparse(node.value) not in ("self", "cls", "super()"):
                yield node.attr
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                yield from parts if parts[0] == "torch" else ()
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and all_strings:
            yield from node.value.split(".")
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("attr"):
            yield from (x.value for x in node.args[1:2] if isinstance(x, ast.Constant))


def test_each_private_name_has_a_test():
    found = {n for _, tree in trees(in_autograd=True) for n in names_in(tree, all_strings=True)}
    assert not set(filter(is_private, found)) - TESTED - STANDARD_LIBRARY


@pytest.mark.slow
def test_each_saved_field_that_is_read_by_name_has_a_test():
    with torch.device("cpu"):
        tested = {name for _, _, fields in saved_fields() for name in fields}
    read = {
        constant.value
        for _, tree in (*trees(in_autograd=True), *trees(in_autograd=False))
        for call in ast.walk(tree)
        if isinstance(call, ast.Call) and ast.unparse(call.func) == "saved"
        for constant in call.args[1:2]
        if isinstance(constant, ast.Constant)
    }
    assert not read - tested - set(" ".join(GPU_FIELDS.values()).split())


@pytest.mark.slow
def test_no_other_package_uses_a_private_name_of_pytorch():
    others = list(trees(in_autograd=False))
    pytorchs = TESTED.union(dir(torch), dir(torch.Tensor), dir(nn.Conv1d(1, 1, 1)))
    own = {name for _, tree in others for name in defined_in(tree)} - pytorchs
    offenders = {
        f"{path}: {name}"
        for path, tree in others
        for name in filter(is_private, names_in(tree, all_strings=False))
        if name not in own | STANDARD_LIBRARY
    }
    assert not offenders


def test_the_operations_that_the_trace_names_exist():
    (tree,) = (t for path, t in trees(in_autograd=False) if path.name == "axis_rules.py")
    strings = [x.value for x in ast.walk(tree) if isinstance(x, ast.Constant)]
    words = {word for text in strings if isinstance(text, str) for word in text.split()}
    windows = {"_adaptive_avg_pool", "_upsample_nearest_exact"}  # The rank is appended to these.
    names = {f"{word}2d" if word in windows else word for word in filter(is_private, words)}
    assert not [name for name in names if not hasattr(torch.ops.aten, name)]
