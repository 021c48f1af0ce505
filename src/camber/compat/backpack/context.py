"""`backpack`: runs extensions on a loss's graph just before autograd uses it up."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import FrameType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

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
from camber.compat.backpack.extensions.backprop_extension import BackpropExtension
from camber.compat.backpack.recording import Visit, disable, remove_hooks

_CONTAINERS = (nn.Sequential, Branches, Parallel, ReduceTuple, torch.fx.GraphModule)


class backpack:
    """Within this context, a backward pass also leaves the extensions' results on the parameters.

    Each pass overwrites them, while `.grad` accumulates as usual. An inner context replaces an
    outer one. After `backward(create_graph=True)` the results can be differentiated.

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
        self._outer.append(backward_function())
        set_backward_function(_Interception(self._backward, _plain_function(), self))

    def __exit__(self, *exception: object) -> None:
        set_backward_function(self._outer.pop())

    @staticmethod
    def _backward(
        plain: Callable[..., Any],
        context: "backpack",
        roots: Sequence[Any],
        cotangents: Sequence[Any],
        keep: bool,
        create_graph: bool,
        inputs: Sequence[Any],
        *rest: Any,
        **options: Any,
    ) -> Any:
        is_idle = not context.exts and context.extension_hook is None
        if is_idle or _is_cambers_own(sys._getframe(1)):
            return plain(roots, cotangents, keep, create_graph, inputs, *rest, **options)
        # Backward passes that the user's hooks start are left alone.
        with running_backward_with(_Interception(_unchanged, plain, context)):
            found = context._prepare(roots, cotangents, create_graph, inputs)
            needed = found is not None and any(ext.keeps_graph for ext in context.exts)
            result = plain(
                roots, cotangents, keep or needed, create_graph, inputs, *rest, **options
            )
            if found is not None:
                if not keep:
                    found.release()
                context._run_hook(found.visits)
        return result

    def _prepare(
        self,
        roots: Sequence[Any],
        cotangents: Sequence[Any],
        create_graph: bool,
        inputs: Sequence[Any],
    ) -> BackwardPass | None:
        """Runs the extensions, unless the pass concerns no parameter of an extended module."""
        if inputs and not any(isinstance(tensor, nn.Parameter) for tensor in inputs):
            return None
        if not all(isinstance(root, Tensor) and root.requires_grad for root in roots):
            return None
        with recording_gradients():
            terms = [(root * c.detach()).sum() for root, c in zip(roots, cotangents, strict=True)]
            variables = [c for c in cotangents if c.requires_grad]
            found = BackwardPass(sum(terms[1:], terms[0]), create_graph, variables)
        for ext in self.exts:
            found.erase(ext.savefield)  # No earlier result may pass for this one's.
        if not (found.parameters and found.models):
            warn(
                "This loss comes from no call of an extended model, so the extensions computed "
                "nothing. Call extend(model) before the forward pass, and do not compile it."
            )
            return None
        self._run_extensions(found)
        return found

    @in_full_float32
    def _run_extensions(self, found: BackwardPass) -> None:
        for ext in self.exts if self.debug else ():
            print("[DEBUG] Running extension", ext)
        with recording_gradients(), disable(), found.session():
            conclusions = [ext.start(found) for ext in self.exts]
            found.feed()
            for ext, conclude in zip(self.exts, conclusions, strict=True):
                results = ext.with_graphs(found, conclude()) if found.create_graph else conclude()
                for name, value in results.items():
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
    """Stands in for autograd's function. Its bound arguments are that function and the context."""


def _unchanged(plain: Callable[..., Any], context: backpack, *args: Any, **options: Any) -> Any:
    return plain(*args, **options)


def _plain_function() -> Callable[..., Any]:
    function = backward_function()
    return function.args[0] if isinstance(function, _Interception) else function


def _is_cambers_own(frame: FrameType | None) -> bool:
    """Whether camber started the backward pass, as `p.hmp` and `hessian_vector_product` do."""
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if not (module.startswith("torch.") or frame.f_code.co_name == "__torch_function__"):
            return module.startswith("camber.")
        frame = frame.f_back
    return False


def _active() -> backpack:
    function = backward_function()
    return function.args[1] if isinstance(function, _Interception) else backpack()


class CTX:
    """Reads the innermost open `backpack` context, and removes the hooks of `extend`."""

    hook_handles: ClassVar[list[RemovableHandle]] = []

    @staticmethod
    def get_active_exts() -> tuple[BackpropExtension, ...]:
        return _active().exts

    @staticmethod
    def is_extension_active(*extension_classes: type[BackpropExtension]) -> bool:
        return any(isinstance(ext, extension_classes) for ext in _active().exts)

    @staticmethod
    def get_debug() -> bool:
        return _active().debug

    @staticmethod
    def get_retain_graph() -> bool:
        return _active().retain_graph

    @staticmethod
    def get_extension_hook() -> Callable[[nn.Module], None]:
        return _active().extension_hook or (lambda module: None)

    @staticmethod
    def add_hook_handle(hook_handle: RemovableHandle) -> None:
        """Has `remove_hooks` remove this hook too."""
        CTX.hook_handles.append(hook_handle)

    @staticmethod
    def remove_hooks() -> None:
        """Makes every extended module plain again, until the next `extend`."""
        remove_hooks()
        while CTX.hook_handles:
            CTX.hook_handles.pop().remove()
