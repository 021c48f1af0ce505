"""`backpack`: runs extensions on a loss's graph just before autograd uses it up."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from camber.autograd.interception import (
    backward_function,
    running_backward_with,
    set_backward_function,
)
from camber.autograd.second_order import recording_gradients
from camber.base.errors import InvalidArgument, warn
from camber.base.float32 import in_full_float32
from camber.compat.backpack.backward_pass import BackwardPass
from camber.compat.backpack.custom_module.branching import Branches, Parallel
from camber.compat.backpack.custom_module.reduce_tuple import ReduceTuple
from camber.compat.backpack.extensions.base import BackpropExtension
from camber.compat.backpack.recording import Visit, disable

_CONTAINERS = (nn.Sequential, Branches, Parallel, ReduceTuple, torch.fx.GraphModule)


class backpack:
    """Within this context, a backward pass also leaves the extensions' results on the parameters.

    Each pass overwrites them, while `.grad` accumulates as usual. An inner context replaces an
    outer one.

    Args:
        *exts: Instances of the classes in `extensions`.
        extension_hook: Called after the pass with each extended module but the containers, in
            backward order. It can read the results, `module.input0` and `module.output`.
        debug: Print each extension and each call of the hook.
        retain_graph: Has no effect: `backward(retain_graph=True)` alone allows another pass.
    """

    def __init__(
        self,
        *exts: BackpropExtension,
        extension_hook: Callable[[nn.Module], None] | None = None,
        debug: bool = False,
        retain_graph: bool = False,
    ) -> None:
        for ext in exts:
            if isinstance(ext, type) and issubclass(ext, BackpropExtension):
                raise InvalidArgument(f"Pass an instance, {ext.__name__}(), and not the class.")
            if not isinstance(ext, BackpropExtension):
                raise InvalidArgument(
                    f"{ext!r} is not an extension from camber.compat.backpack.extensions."
                )
        self.exts, self.extension_hook = exts, extension_hook
        self.debug, self.retain_graph = debug, retain_graph
        self._outer: list[Callable[..., Any]] = []

    def __enter__(self) -> None:
        outer = backward_function()
        plain = outer.args[0] if isinstance(outer, _Interception) else outer
        self._outer.append(outer)
        is_idle = not self.exts and self.extension_hook is None
        set_backward_function(plain if is_idle else _Interception(self._backward, plain))

    def __exit__(self, *exception: object) -> None:
        set_backward_function(self._outer.pop())

    def _backward(
        self,
        plain: Callable[..., Any],
        roots: Sequence[Any],
        cotangents: Sequence[Any],
        keep: bool,
        create_graph: bool,
        inputs: Sequence[Any],
        *rest: Any,
        **options: Any,
    ) -> Any:
        with running_backward_with(plain):
            found = _read(roots, cotangents, inputs)
            if found is not None:
                self._run_extensions(found)
            needed = found is not None and any(ext.keeps_graph for ext in self.exts)
            result = plain(
                roots, cotangents, keep or needed, create_graph, inputs, *rest, **options
            )
            if found is not None:
                if not keep:
                    found.release()
                self._run_hook(found.visits)
        return result

    @in_full_float32
    def _run_extensions(self, found: BackwardPass) -> None:
        for ext in self.exts:
            if self.debug:
                print("[DEBUG] Running extension", ext)
            found.erase(ext.savefield)  # so that no earlier result passes for this one's
        with recording_gradients(), disable(), found.session():
            conclusions = [ext.start(found) for ext in self.exts]
            found.feed()
            for ext, conclude in zip(self.exts, conclusions, strict=True):
                for name, value in conclude().items():
                    setattr(found.parameters[name], ext.savefield, value)

    def _run_hook(self, visits: list[Visit]) -> None:
        if self.extension_hook is None:
            return
        backwards = sorted(visits, key=lambda visit: -visit.time)
        for module, visit in {visit.module: visit for visit in backwards}.items():
            if isinstance(module, _CONTAINERS):
                continue
            if self.debug:
                print("[DEBUG] Running extension hook on", module)
            shown = {f"input{i}": tensor for i, tensor in enumerate(visit.inputs)}
            shown = {
                name: tensor
                for name, tensor in {**shown, "output": visit.value}.items()
                if tensor is not None and not hasattr(module, name)  # BERT has a child `output`
            }
            vars(module).update(shown)
            try:
                self.extension_hook(module)
            finally:
                for name in shown:
                    vars(module).pop(name, None)


class _Interception(partial[Any]):
    """A context's stand-in for autograd's function, which is its one bound argument."""


def _read(
    roots: Sequence[Any], cotangents: Sequence[Any], inputs: Sequence[Any]
) -> BackwardPass | None:
    """`None` for a pass that concerns no parameter of an extended module."""
    if inputs and not any(isinstance(tensor, nn.Parameter) for tensor in inputs):
        return None
    if not all(isinstance(root, Tensor) and root.requires_grad for root in roots):
        return None
    with recording_gradients():
        terms = [(root * c.detach()).sum() for root, c in zip(roots, cotangents, strict=True)]
        found = BackwardPass(sum(terms[1:], terms[0]))
    if found.parameters and found.models:
        return found
    warn(
        "This loss comes from no call of an extended model, so the extensions computed nothing. "
        "Call extend(model) before the forward pass, and do not compile it."
    )
    return None
