"""The user's code in a backward pass: hooks on tensors and on nodes, and custom functions.

Such code may change a gradient, as gradient reversal does, and must then act exactly once. It may
write to its cotangent, so it gets a copy. And it may be nonlinear, as clipping is. That matters
because camber backpropagates the summed loss, and divides by the number of samples at the end.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Variable
from torch.autograd.graph import GradientEdge
from torch.utils.hooks import BackwardHook

from camber.autograd.graph import Graph, Node, is_custom, kind, outputs, run_node, zeros_for
from camber.autograd.tensors import identical, versions, widened
from camber.autograd.vjp import vjp
from camber.base.errors import CamberError

_GETS_COPIES, _IS_WATCHED = "camber.gets_copies", "camber.is_watched"


def copies(cotangents: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(None if cotangent is None else cotangent.clone() for cotangent in cotangents)


def secure(graph: Graph) -> None:
    """Makes a graph safe for many backward passes, or refuses it if its gradient would be wrong."""
    for node, inputs in graph.items():
        if is_custom(node) and _GETS_COPIES not in node.metadata:
            # Other libraries' reentrant checkpoints make the parameters inside them look unused.
            if "checkpoint" in kind(node).lower():
                raise CamberError(
                    f"{kind(node)} hides part of the graph. Turn this checkpointing off."
                )
            node.metadata[_GETS_COPIES] = True
            node.register_prehook(copies)
        elif kind(node) == "AsStridedScatter" and inputs[0][0] is not None:
            raise CamberError(
                "PyTorch's gradient of as_strided_scatter in its first argument is wrong. Write "
                "into a view of a clone, or give camber.Objective the model without TorchScript."
            )


def _hook_tables(node: Node) -> list[dict[int, Callable[..., Any]]]:
    """The hooks that run before the node, and those that run after it.

    PyTorch shows these tables only through a hook's handle, so one is registered and removed.
    """
    tables = []
    for register in (node.register_prehook, node.register_hook):
        handle = register(copies)
        tables.append(handle.hooks_dict_ref())
        handle.remove()
    return tables


def has_node_hook(node: Node) -> bool:
    """Whether the user's code has hooked the node, as `Module.register_backward_hook` does."""
    hooks = (hook for table in _hook_tables(node) for hook in table.values())
    return any(map(_is_users, hooks))


def _is_users(hook: Any) -> bool:
    return not (hook is copies or isinstance(hook, OwnHook))


class OwnHook(partial[Any]):
    """Marks a hook as camber's own."""


class _Probe(Tensor):
    """A cotangent that notices when a hook reads it."""

    was_read = False

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for argument in torch.utils._pytree.tree_leaves((args, kwargs)):
            if isinstance(argument, _Probe):
                argument.was_read = True
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def _run_tensor_hooks(edge: GradientEdge) -> tuple[bool, bool]:
    """Whether the hooks of a tensor read a cotangent of zeros, and whether they change it."""
    form = outputs(edge.node)[edge.output_nr]
    if form.is_nested_tensor:
        return False, False
    # Zeros leave a retained gradient as it is.
    zeros = zeros_for(form)
    probe = zeros.as_subclass(_Probe)
    (found,) = Variable._execution_engine.run_backward(
        (edge,), (probe,), True, False, (edge,), allow_unreachable=True, accumulate_grad=False
    )
    return probe.was_read, found is not probe or versions([zeros]) != [0]


def has_tensor_hook(edge: GradientEdge) -> bool:
    """Whether a hook there could change a gradient. The graph does not show such hooks."""
    return any(_run_tensor_hooks(edge))


def hooked_nodes(graph: Graph) -> Iterator[Node]:
    """Those at which a hook of the user's sees the gradients of the node, or of an output."""
    used: dict[Node | None, set[int]] = {}
    for source, index in (edge for inputs in graph.values() for edge in inputs):
        used.setdefault(source, set()).add(index)
    for node in graph:
        # An output that nothing uses may be undefined, and cannot be probed.
        edges = (GradientEdge(node, i) for i in used.get(node) or range(len(outputs(node))))
        if has_node_hook(node) or any(map(has_tensor_hook, edges)):
            yield node


def changes_gradient(edge: GradientEdge) -> bool:
    """Whether a hook there replaces or overwrites its cotangent. Most hooks only watch."""
    return _run_tensor_hooks(edge)[1]


def before_hooks(
    root: Tensor,
    edges: Sequence[GradientEdge],
    cotangent: Tensor | None = None,
    *,
    create_graph: bool = False,
) -> list[Tensor | None]:
    """`vjp` without the tensor hooks at `edges`, for a second pass that starts there.

    `autograd.grad` applies a tensor's hooks to its result only if the pass ends at that tensor. So
    the pass is made to go one node further.
    """
    further = []
    for edge in filter(has_tensor_hook, edges):
        sources = (GradientEdge(node, i) for node, i in edge.node.next_functions if node)
        further.append(next(sources, edge))
    return vjp([root], [*edges, *further], [cotangent], create_graph=create_graph)[: len(edges)]


class LinearityMonitor:
    """Notices when a hook or a custom backward is not linear in the cotangent that it gets.

    Whenever such code changes a gradient, it runs again on a much smaller multiple of it. A
    clipping that does not bind passes that test, and has not changed the result either.

    Attributes:
        fault: The first code that failed the test.
    """

    def __init__(self) -> None:
        self.fault: str | None = None
        self._is_paused = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For backward passes of probes, whose cotangents enter no result."""
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def tensor_hook(self, hook: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """A hook to register in place of the user's, which gives that a copy to write to."""

        def on_a_copy(cotangents: Sequence[Any]) -> tuple[Any, ...] | None:
            own = copies(cotangents)
            before, result = versions(own), hook(*own)
            return (result,) if result is not None else own if versions(own) != before else None

        def run(cotangent: Tensor | None) -> Any:
            if (result := on_a_copy([cotangent])) is None:
                return None
            if cotangent is not None and cotangent.requires_grad and not result[0].requires_grad:
                # The hook has cut the graph of the gradient, as returning its `.data` does.
                if identical(result[0], cotangent):
                    return None
                if bool(result[0].any()):
                    self.fault = self.fault or "a hook that detaches its result"
            self._test("a hook on a tensor", on_a_copy, [cotangent], result)
            return result[0]

        return run

    def watch(self, graph: Graph, *, may_have_hooks: bool) -> None:
        """Tests the graph's custom functions and node hooks in each backward pass from now on."""
        for node in graph:
            if not (may_have_hooks or is_custom(node)) or _IS_WATCHED in node.metadata:
                continue
            node.metadata[_IS_WATCHED] = True
            for table in _hook_tables(node) if may_have_hooks else ():
                for key, hook in table.items():
                    if _is_users(hook) and not self._watch_module_hooks(hook):
                        table[key] = self._node_hook(hook)
            if is_custom(node):
                node.register_prehook(OwnHook(self._custom_backward, kind(node)))

    def _watch_module_hooks(self, hook: Any) -> bool:
        """Whether it is PyTorch's runner of a module's full backward hooks, which are then tested.

        That runner keeps state between two nodes, so it cannot itself be run a second time.
        """
        is_runner = getattr(hook, "__module__", None) == BackwardHook.__module__
        for cell in hook.__closure__ if is_runner else ():
            if isinstance(runner := cell.cell_contents, BackwardHook):
                for name in ("user_hooks", "user_pre_hooks"):
                    setattr(runner, name, [self._module_hook(x) for x in getattr(runner, name)])
        return is_runner

    def _module_hook(self, hook: Callable[..., Any]) -> OwnHook:
        def run(module: Any, *gradients: tuple[Any, ...]) -> Any:
            return self._node_hook(partial(hook, module))(*gradients)

        return hook if isinstance(hook, OwnHook) else OwnHook(run)

    def _node_hook(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        def run(changeable: tuple[Any, ...], *others: tuple[Any, ...]) -> Any:
            def on_a_copy(gradients: Sequence[Any]) -> Any:
                own, rest = copies(gradients[: len(changeable)]), gradients[len(changeable) :]
                before, result = versions(own), hook(own, *([tuple(rest)] if others else []))
                return own if result is None and versions(own) != before else result

            given = [*changeable, *(others[0] if others else ())]
            if (result := on_a_copy(given)) is not None:
                self._test("a hook on a module or a node", on_a_copy, given, result)
            return result

        return run

    def _custom_backward(self, name: str, cotangents: tuple[Any, ...]) -> None:
        # A hook that held its own node would keep the graph alive for good.
        node = torch._C._current_autograd_node()
        if self.fault is None and not self._is_paused and all(c is not None for c in cotangents):
            with torch.no_grad():
                result = run_node(node, *copies(cotangents))
            self._test(name, lambda given: run_node(node, *given), cotangents, result)

    @torch.no_grad()
    def _test(
        self, name: str, function: Callable[[Any], Any], given: Sequence[Any], result: Sequence[Any]
    ) -> None:
        present = [x for x in given if x is not None]
        if self._is_paused or self.fault is not None or not present:
            return
        # A power of two scales exactly. Half precision leaves little room before it underflows.
        factor = 2.0**-4 if any(x.dtype == torch.float16 for x in present) else 2.0**-16
        smaller = [None if x is None else x * factor for x in given]
        for large, small in zip(result, function(smaller) or smaller, strict=False):
            if isinstance(large, Tensor) and isinstance(small, Tensor):
                precision = torch.finfo(large.dtype)
                large, small = (widened(x.to_dense()) for x in (large, small))
                underflow = precision.tiny * precision.eps * large.numel() ** 0.5
                allowed = 8 * precision.eps * factor * large.norm() + 8 * underflow
                if (small - factor * large).norm() > allowed:
                    self.fault = name
