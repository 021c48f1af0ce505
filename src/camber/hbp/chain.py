"""A forward pass as a chain of stages, found in its autograd graph.

A *cut* is a tensor through which alone everything before it reaches the model's output. The input
and the output of each module call are tried as cuts, and a *stage* is the graph between two cuts.
So code between two modules is a stage too. A skip connection or a reused weight lies inside one
stage, where autograd accounts for it.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule

from camber.autograd.graph import creation_order
from camber.autograd.hooks import changes_gradient, has_node_hook
from camber.autograd.modules import forward_hooks, own_parameters
from camber.autograd.tensors import identical, view_base
from camber.base.errors import CamberError
from camber.hbp.derivatives import Derivative, Port

_LAYERS = (
    *(nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


@dataclass
class Call:
    """One call of a module. `input` is the tensor that it got, and is kept only if `is_layer`."""

    name: str
    module: nn.Module
    source: Port | None
    input: Tensor | None
    output: Port | None = None


@dataclass
class Stage:
    """z = f(x, θ) between two cuts.

    Attributes:
        source: x, or `None` where nothing before this stage has a derivative.
        output: z.
        call: The innermost module call that computes just this stage, if there is one.
        params: The chosen parameters that it uses, and no other stage does.
    """

    source: Port | None
    output: Port
    call: Call | None
    params: dict[str, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.leaves = {name: Port.of(parameter) for name, parameter in self.params.items()}

    @property
    def label(self) -> str:
        if self.call is not None:
            kind = type(self.call.module).__name__
            return f"{kind} {self.call.name!r}" if self.call.name else kind
        if self.params:
            names = [*self.params][:3] + ["…"] * (len(self.params) > 3)
            return f"the code that uses {', '.join(names)}"
        return f"the code that ends in {self.output.edge.node.name()}"

    @cached_property
    def layer(self) -> Any:
        """The module, if this stage is just a linear layer, a convolution or an embedding."""
        if self.call is None or self.call.input is None or has_node_hook(self.output.edge.node):
            return None
        module: Any = self.call.module
        own = (module.weight, getattr(module, "bias", None))
        is_own = all(any(p is q for q in own) for p in self.params.values())
        return module if is_own and own[0] is not own[1] else None

    def is_layer_over(self, samples: int) -> bool:
        """Whether this stage is a `layer` whose batch axis divides evenly among the samples."""
        if self.layer is None:
            return False
        is_batched = len(self.output.shape) > 1 + len(getattr(self.layer, "kernel_size", ()))
        return self.output.shape[0] % samples == 0 if is_batched else samples == 1

    @property
    def layer_input(self) -> Any:
        """The tensor that `layer` got."""
        return self.call and self.call.input

    @cached_property
    def in_input(self) -> Derivative:
        assert self.source is not None
        return self._derivative(self.source, self.label)

    def in_parameter(self, name: str) -> Derivative:
        label = f"{name} in {self.label}" if self.call else self.label
        return self._derivative(self.leaves[name], label)

    def _derivative(self, source: Port, label: str) -> Derivative:
        affine = self.layer is not None
        return Derivative(self.output, source, label, affine=affine)


def port_of(value: object) -> Port | None:
    """The port of a tensor that is in the graph, and `None` for anything else."""
    if isinstance(value, nn.Parameter) and not value.view_as(value).requires_grad:
        return None  # camber has frozen it, while its own `requires_grad` shows the user's setting.
    return Port.of(value) if isinstance(value, Tensor) and value.requires_grad else None


def is_layer(module: nn.Module) -> bool:
    """Whether it is a linear layer, a convolution or an embedding with PyTorch's own forward."""
    kind = next((kind for kind in _LAYERS if isinstance(module, kind)), None)
    if kind is None or "weight" not in own_parameters(module):
        return False
    # A convolution's forward calls a second method, which a subclass may override too.
    methods = {name: method for name, method in vars(kind).items() if "forward" in name}
    return all(getattr(getattr(module, n), "__func__", None) is m for n, m in methods.items())


@contextmanager
def recording(model: nn.Module) -> Iterator[list[Call]]:
    """Collect the calls of a model's modules, inner ones first. Its results do not change."""
    names = {module: name for name, module in model.named_modules()}
    running: list[Call] = []
    finished: list[Call] = []
    has_global_hooks = bool(forward_hooks(nn.Module()))

    def enter(module: nn.Module, args: tuple, kwargs: dict) -> None:
        given = [*args, *kwargs.values()]
        first = given[0] if given else None
        keep = len(given) == 1 and isinstance(first, Tensor) and is_layer(module)
        # It is copied, as the forward pass may write to it, and such a write may be undone later.
        value = given[0].detach().clone() if keep else None
        running.append(Call(names[module], module, port_of(first), value))

    def leave(module: nn.Module, args: tuple, output: Any) -> Any:
        while (call := running.pop()).module is not module:
            pass  # That call raised an exception, and the model caught it.
        # A global hook runs before this one, and may have changed the layer's output.
        is_doubtful = has_global_hooks and call.input is not None
        if is_doubtful and not identical(module.forward(call.input), output):
            call.input = None
        if call.input is not None and view_base(output) is not output:
            output = output.clone()  # An in-place activation would drop a view from the graph.
        call.output = port_of(output)
        finished.append(call)
        return output

    with ExitStack() as hooks:
        for module, name in names.items():
            # A scripted module takes no hooks. A parametrization gives a weight, not an activation.
            if not isinstance(module, ScriptModule) and "parametrizations" not in name.split("."):
                hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(leave, prepend=True))
        yield finished


def find_stages(
    calls: list[Call], source: Port | None, output: Port, params: Mapping[str, Tensor]
) -> list[Stage]:
    """Cut the graph from `source` to `output` wherever a module's input or output allows it.

    Without a `source`, the chain starts at the first stage that uses one of `params`.
    """
    order = _upstream(output.edge.node, set())
    used = {edge for node in order for edge in node.next_functions}
    ports = {port.key: port for call in calls for port in (call.source, call.output) if port}
    inner = [
        port
        for key, port in ports.items()
        if key in used and key[0].next_functions and (source is None or key != source.key)
    ]
    inner.sort(key=lambda port: creation_order(port.edge.node))
    cuts = [source, *_unbypassed(source, inner, output), output]

    seen = set() if source is None else {source.edge.node}
    names = {Port.of(p).edge.node: name for name, p in params.items() if p.requires_grad}
    spanning = {_span(call.source, call.output): call for call in reversed(calls)}
    stages: list[Stage] = []
    for start, end in pairwise(cuts):
        assert end is not None
        nodes = _upstream(end.edge.node, seen)
        own = {names[node]: params[names[node]] for node in nodes if node in names}
        if stages or own or source is not None:
            call = spanning.get(_span(start, end))
            stages.append(Stage(start if stages else source, end, call, own))
    for stage in stages:
        _refuse_hooks(stage)
    return stages


def _refuse_hooks(stage: Stage) -> None:
    """A gradient hook at a cut would act in both stages that meet there, or in neither."""
    if any(port and changes_gradient(port.edge) for port in (stage.source, stage.output)):
        raise CamberError(
            f"A hook changes the gradient at the input or the output of {stage.label}, where "
            "Hessian backpropagation cuts the model. Write it as a torch.autograd.Function, or "
            "use KFLR or camber.GGN."
        )


def _span(*ports: Port | None) -> tuple:
    return tuple(port and port.key for port in ports)


def _upstream(root: Any, seen: set) -> list[Any]:
    """The nodes that lead to `root` and are not yet in `seen`, each after its own inputs."""
    order, stack = [], [(root, False)]
    while stack:
        node, is_done = stack.pop()
        if is_done:
            order.append(node)
        elif node is not None and node not in seen:
            seen.add(node)
            stack += [(node, True), *((parent, False) for parent, _ in node.next_functions)]
    return order


def _unbypassed(source: Port | None, candidates: list[Port], output: Port) -> list[Port]:
    """The candidates that are cuts: no edge of the graph leads around them. Oldest come first."""
    seen = set() if source is None else {source.edge.node}
    first_needed_by: dict[Any, int] = dict.fromkeys(seen, 0)
    for i, port in enumerate([*candidates, output]):
        first_needed_by.update(dict.fromkeys(_upstream(port.edge.node, seen), i))
    bypassed = {
        i
        for node, stop in first_needed_by.items()
        for edge in node.next_functions
        for i in range(first_needed_by.get(edge[0], stop), stop)
        if edge != candidates[i].key
    }
    # Of two outputs of one node, the second is no cut, although no edge leads around it.
    return [
        port
        for i, port in enumerate(candidates)
        if i not in bypassed and first_needed_by[port.edge.node] == i
    ]
