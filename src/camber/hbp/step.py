"""One step of Hessian backpropagation, through a module, a Sequential or a loss."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from camber.autograd.custom_functions import autocast_for_backward, check_custom_functions
from camber.autograd.graph import Graph, coarsest_dtype
from camber.autograd.modules import forward_hooks
from camber.autograd.second_order import GradientGraph, check_symmetry
from camber.autograd.tensors import noise_like, versions
from camber.autograd.trusted import untrusted
from camber.base.errors import CamberError, InvalidArgument
from camber.base.float32 import in_full_float32
from camber.hbp.averaged import Averaged
from camber.hbp.chain import Stage, find_stages, recording
from camber.hbp.derivatives import Port, Product
from camber.hbp.factors import Factors
from camber.hbp.operators import BackpropagatedHessian, Options, sub_blocks
from camber.hbp.recursion import Exact, Message, backpropagate
from camber.linalg.block_diagonal import BlockDiagonal
from camber.linalg.dense import Dense, to_operator
from camber.linalg.function_operator import FunctionOperator
from camber.linalg.layout import Layout
from camber.linalg.operator import Operator
from camber.objective.parameters import require_whole
from camber.runtime.fingerprint import Fingerprint
from camber.runtime.isolation.runner import Attempt, Runner
from camber.runtime.plan import autocast_dtype
from camber.runtime.ranks import Counts

_LINKS = ((nn.LogSoftmax, nn.NLLLoss), (nn.Sigmoid, nn.BCELoss))


@dataclass(frozen=True)
class Step:
    """What `backward_hessian` returns.

    Attributes:
        input: The Hessian in the input. It is `None` for an input of integers.
        input_gradient: The gradient in the input, where the output's was known.
        params: The block of each parameter that requires grad, by name.
    """

    input: Operator | None
    input_gradient: Tensor | None
    params: dict[str, Operator]


@in_full_float32
def backward_hessian(
    module: nn.Module | Callable[..., Tensor],
    x: Tensor,
    output_hessian: Any = None,
    *,
    output_gradient: Tensor | None = None,
    target: Any = None,
    residual: str = "exact",
    average_input: str | None = None,
    average_params: str | None = None,
    split: int = 1,
) -> Step:
    """The Hessians in a module's input and parameters, from the Hessian in its output.

    For z = module(x), with Jacobian K and δ = ∂loss/∂z, it is Kᵀ H K + Σₖ δₖ ∇²zₖ. The second
    term is the residual. Steps chain: `.input` and `.input_gradient` of one are
    `output_hessian` and `output_gradient` of the one before it.

    Args:
        module: Any module or function of one tensor; a loss; or a Sequential that ends in one.
        x: Its input, with the samples along axis 0.
        output_hessian: A symmetric matrix, an operator, or a function of a flat vector. It is
            over the flattened batch or, with averages, over one sample's features.
        output_gradient: δ. Only residuals and `.input_gradient` need it.
        target: The second argument of a loss. A loss needs neither output argument, and its own
            Hessian is kept whatever `residual` says.
        residual: `"exact"` gives the Hessian and `"zero"` the GGN. `"clip"` and `"abs"` remove
            or flip the negative entries of each module's residual, which must be elementwise.
        average_input: `None` is exact and matrix-free. Otherwise Hessians are dense and summed
            over the batch, and a module maps H to meanₙ KₙᵀHKₙ (`"outer"`) or K̄ᵀHK̄ (`"mean"`).
        average_params: The same for the blocks. If one average is given, the other defaults to
            `"outer"`.
        split: Divide each block by output rows into at most this many independent sub-blocks, as
            `torch.chunk` does.
    """
    options = Options(residual, average_input, average_params, split)
    if not isinstance(x, Tensor) or x.is_complex() or x.numel() == 0:
        raise InvalidArgument("x must be a real tensor that is not empty.")
    root = module if isinstance(module, nn.Module) else nn.Module()
    require_whole(root, "camber.hbp")
    params: dict[str, Tensor] = {n: p for n, p in root.named_parameters() if p.requires_grad}
    is_loss = output_hessian is None
    if is_loss and output_gradient is not None:
        raise InvalidArgument("output_gradient needs an output_hessian. A loss takes neither.")

    rules = options.rules(len(x) if x.ndim else 1)
    runner = Runner([root], params, autocast_dtype(x.device))

    @contextmanager
    def backward_passes() -> Iterator[None]:
        with runner.session(), autocast_for_backward(graph):
            yield
        Counts(nonlinear=runner.linearity.fault).require_linear("A Hessian")

    with runner.session():
        body, loss, graph = _stages(runner, module, x, target, params, is_loss, residual != "zero")
    with backward_passes():
        if is_loss:
            message = _through_loss(loss, rules, residual)
        else:
            message = _message(output_hessian, output_gradient, body[-1], rules)
        message = backpropagate(body, message, rules, residual)

    def later(product: Product, vector: Tensor) -> Tensor:
        with backward_passes():
            return product(vector)

    check = _change_detector(root)
    blocks = {}
    for name, parameter in params.items():
        block, shape = message.blocks.get(name, torch.zeros_like), tuple(parameter.shape)
        if isinstance(block, Factors):
            block = block.block()
        else:
            block = BackpropagatedHessian(partial(later, block), parameter, check, name)
        parts = sub_blocks(block, shape, split)
        blocks[name] = parts[0] if len(parts) == 1 else BlockDiagonal(parts, Layout({name: shape}))
    if not x.is_floating_point():
        return Step(None, None, blocks)
    gradient = None if message.gradient is None else message.gradient.view(x.shape)
    if options.is_exact:
        hessian = BackpropagatedHessian(partial(later, message.hessian), x, check)
        return Step(hessian, gradient, blocks)
    return Step(Dense(message.hessian, symmetric=True), gradient, blocks)


def _change_detector(module: nn.Module) -> Callable[[], None]:
    """A function that raises once the graph that was just built no longer fits the module."""
    parameters = list(module.parameters())
    if not parameters:
        return lambda: None
    fingerprint, before = Fingerprint(module), versions(parameters)

    def require_unchanged() -> None:
        fingerprint.require_unchanged()
        if versions(parameters) != before:  # Autograd rejects even a write of the same values.
            raise CamberError("A parameter was written to after backward_hessian. Call it again.")

    return require_unchanged


def _stages(
    runner: Runner,
    module: Any,
    x: Tensor,
    target: Any,
    params: dict[str, Tensor],
    is_loss: bool,
    is_curved: bool,
) -> tuple[list[Stage], list[Stage], Graph]:
    """Runs the module. Returns the stages before the loss, the loss as one stage, and the graph.

    Args:
        is_curved: Whether the module's own second derivatives will be used.
    """
    *layers, last = _members(module) if is_loss and target is not None else [module]
    link = []
    if layers and any(isinstance(layers[-1], a) and isinstance(last, b) for a, b in _LINKS):
        link = [layers.pop()]
    leaf = x.detach().clone().requires_grad_(x.is_floating_point())

    seen: list[Any] = []

    def run_module(attempt: Attempt) -> Any:
        with recording(runner.modules[0]) as calls:
            value = leaf.clone()  # The module may write to its input, which a leaf would forbid.
            source = Port.of(value) if value.requires_grad else None
            for layer in layers:
                value = layer(value)
            if not isinstance(value, Tensor):
                raise CamberError("The modules before the loss must hand it one tensor.")
            boundary = Port.of(value) if value.requires_grad else None
            for layer in link:
                value = layer(value)
            seen[:] = calls, source, boundary
            return last(value, *(() if target is None else (_ordinary(target),)))

    value, graph, *_ = runner.run(run_module, None, 2)
    calls, source, boundary = seen
    if not isinstance(value, Tensor) or not value.requires_grad:
        raise CamberError(
            f"{type(module).__name__} must return one tensor that depends differentiably on its "
            "input or parameters. Wrap it in a module that does."
        )
    if is_loss and value.numel() != 1:
        raise InvalidArgument(
            f"The output has shape {tuple(value.shape)}, so output_hessian is needed. Only a "
            "scalar loss does without."
        )
    leaves = {name: t for name, t in {"": leaf, **params}.items() if t.requires_grad}
    with runner.linearity.paused(), autocast_for_backward(graph):
        check_custom_functions(
            graph, lambda: runner.run(run_module, None, 2).result, list(leaves.values())
        )
        if is_curved:
            _check_second_derivative(value, leaves, graph)
    stages = find_stages(calls, source, Port.of(value), params)
    if not is_loss:
        return stages, [], graph
    ends = [stage.output.key for stage in stages]
    if boundary and boundary.key not in [*ends, source and source.key]:
        raise CamberError("The loss shares a parameter with the modules before it. Use Hessian.")
    count = ends.index(boundary.key) + 1 if boundary and boundary.key in ends else 0
    tail = stages[count:]
    own = {name: p for stage in tail for name, p in stage.params.items()}
    call = tail[0].call if len(tail) == 1 else None
    return stages[:count], [Stage(tail[0].source, tail[-1].output, call, own)], graph


def _check_second_derivative(value: Tensor, leaves: dict[str, Tensor], graph: Graph) -> None:
    """Refuses a hook or an operation that makes autograd's second derivative asymmetric."""
    gradient = GradientGraph(value, noise_like(value), leaves)
    eps = torch.finfo(coarsest_dtype(graph)).eps
    check_symmetry(gradient, leaves, {"hooks", *untrusted(graph)}, eps)


def _members(module: Any) -> list[Any]:
    """The modules of a Sequential, whose last one is opened too if it is a Sequential."""
    if getattr(type(module), "forward", None) is not nn.Sequential.forward or len(module) == 0:
        return [module]
    if forward_hooks(module) != forward_hooks(nn.Module()):
        raise CamberError(
            "A Sequential that ends in the loss is run module by module, which would skip its own "
            "forward hooks. Put them on an inner container: nn.Sequential(model, loss)."
        )
    return [*list(module)[:-1], *_members(module[-1])]


def _ordinary(value: Any) -> Any:
    """A tensor that autograd may save, and that the user cannot change afterwards."""
    return value.detach().clone() if isinstance(value, Tensor) else value


def _through_loss(loss: list[Stage], rules: Exact | Averaged, residual: str) -> Message:
    if residual != "exact" and loss[0].params:
        raise CamberError(
            f"With residual={residual!r} it must be clear where the loss begins, but this one "
            f"uses {', '.join(loss[0].params)}. Pass nn.Sequential(model, loss) and a target."
        )
    return backpropagate(loss, Message(None, loss[0].output.full(1)), rules, "exact")


def _message(hessian: Any, gradient: Any, last: Stage, rules: Exact | Averaged) -> Message:
    """The checked `output_hessian` and `output_gradient`, in the form that the rules take."""
    output = last.output
    is_averaged = isinstance(rules, Averaged)
    size = rules.features(output, last.label) if isinstance(rules, Averaged) else output.size
    if callable(hessian):
        operator: Operator = FunctionOperator(hessian, (size, size), output.full(0))
    else:
        operator = to_operator(hessian)
    if isinstance(operator, Dense):  # A copy in the model's precision is safe from later writes.
        matrix = torch.as_tensor(operator.to_dense(), dtype=output.wide, device=output.device)
        operator = Dense(matrix, symmetric=operator.symmetric)
    if operator.shape != (size, size):
        over = "one sample's features" if is_averaged else "the flattened batch"
        raise InvalidArgument(
            f"output_hessian must be {size} × {size}, over {over} of the output "
            f"{tuple(output.shape)}, not {operator.shape[0]} × {operator.shape[1]}."
        )
    if isinstance(operator, Dense) and not operator.symmetric:
        raise InvalidArgument("output_hessian must be symmetric.")
    if gradient is not None:
        if not isinstance(gradient, Tensor) or gradient.shape not in (output.shape, (output.size,)):
            raise InvalidArgument(
                f"output_gradient must be a tensor of shape {tuple(output.shape)}."
            )
        gradient = _ordinary(gradient).flatten()
    if is_averaged:
        dense = torch.as_tensor(operator.to_dense(), dtype=output.wide, device=output.device)
        return Message(dense.detach(), gradient)
    return Message(lambda v: torch.as_tensor(operator @ v, device=v.device), gradient)
