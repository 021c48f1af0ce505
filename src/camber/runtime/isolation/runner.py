"""The one way into the user's code, whether that is the model, the loss or the penalty."""

import inspect
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from camber.autograd.dispatch import Call, Observer, observing
from camber.autograd.eager import Checkpoint, eager
from camber.autograd.graph import Graph, is_custom, walk
from camber.autograd.hooks import LinearityMonitor, secure
from camber.autograd.modules import own_parameters
from camber.autograd.replacements import overrides
from camber.autograd.replacements.overrides import Overrides, Overriding
from camber.autograd.second_order import recording_gradients, repair
from camber.base.autocast import without_autocast
from camber.base.errors import CamberError
from camber.base.float32 import full_float32
from camber.base.interrupts import held_interrupts
from camber.objective import batches
from camber.runtime.isolation import records
from camber.runtime.isolation.randomness import GENERATORS, OWN_GENERATORS, TORCH, Randomness
from camber.runtime.isolation.state import Changes, Isolation, exposed, restoring_buffers
from camber.runtime.recomputation.replay import Replayer
from camber.runtime.shards.weights import Shards

Result = TypeVar("Result")

# These give Python a tensor's values or its memory, with no operation that an observer would see.
_TO_NUMPY = (Tensor.numpy, Tensor.__array__)
_READERS = (*_TO_NUMPY, Tensor.tolist, Tensor.__dlpack__, Tensor.data_ptr)

# What each model drew from in its last run. A wrong hint costs a repeated run, and nothing else.
_last_drawn: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


class Run(NamedTuple, Generic[Result]):
    """What one run of the user's code gives.

    Attributes:
        graph: The nodes behind the tensors in `result`.
        changes: What it did to the model's state. That has been undone.
        is_random: Whether it drew from a global generator.
        has_hooks: Whether it may have put hooks on the graph, which does not show them.
    """

    result: Result
    graph: Graph
    changes: Changes
    is_random: bool
    has_hooks: bool


class _Restart(BaseException):
    """Not an `Exception`, so that the user's code does not catch it."""


class Attempt(Observer):
    """One try at a run. The function that is run may add its own observers and overrides.

    Attributes:
        checkpoint: Gives the context that a checkpointed part of the code runs in.
    """

    def __init__(self, table: Overrides, randomness: Randomness) -> None:
        self.overrides, self._randomness = table, randomness
        self.observers: list[Observer] = [self]
        self.checkpoint: Checkpoint = nullcontext
        self.is_abandoned = self.has_hooks = False

    def restart(self) -> NoReturn:
        """Starts the run again. The caller must have changed whatever made that necessary."""
        self.is_abandoned = True
        raise _Restart

    def before(self, call: Call) -> None:
        is_unseeded = call.operation.is_random and TORCH not in self._randomness.used
        if is_unseeded and call.draws() and call["generator"] is None:
            self._randomness.used.add(TORCH)
            self.restart()


class Runner:
    """Runs functions that use some modules, and leaves no trace on those or on the random state.

    A run may turn out to need other settings: it draws random numbers, or takes a derivative of its
    own. It is then started again, and later runs keep those settings.

    Args:
        roots: The modules. The first is the model.
        chosen: The parameters that graphs are built for.
        autocast: The type that the code runs under, if any.
        runs_once: Whether the function cannot be started again. It then gets all those settings.
        functions: The user's functions that will run, which may hold random generators.
        shards: See `Plan`.

    Attributes:
        linearity: Watches the user's code in the backward passes through all these graphs.
        replayer: Recomputes what they have forgotten.
    """

    def __init__(
        self,
        roots: Sequence[nn.Module],
        chosen: dict[str, Tensor],
        autocast: torch.dtype | None,
        *,
        runs_once: bool = False,
        functions: Sequence[Any] = (),
        shards: Shards | None = None,
    ) -> None:
        captured = (value for function in functions for value in records.captured(function))
        self._generators = [value for value in captured if type(value) in OWN_GENERATORS]
        self._model, self._chosen, self._autocast = roots[0], chosen, autocast
        self.modules = list({id(m): m for root in roots for m in root.modules()}.values())
        held = (p for module in self.modules for p in own_parameters(module).values())
        self._parameters = list({id(p): p for p in held if p is not None}.values())
        if shards is not None:
            self._parameters = list(map(shards.stand_in_for, self._parameters))
        self._shards = shards
        self.devices = list({p.device: None for p in self._parameters}) or [torch.device("cpu")]
        self.linearity, self._takes_derivatives = LinearityMonitor(), runs_once
        used = GENERATORS if runs_once else _last_drawn.get(self._model, ())
        self._randomness = Randomness(self.devices, used)
        self._users_flags: dict[int, bool] = {}
        self._has_backward_code = self._has_frozen = self._reads_flags = False
        self._session, self.replayer = (
            ExitStack(),
            Replayer(shards.pinning if shards else nullcontext),
        )

    @contextmanager
    def session(self) -> Iterator[None]:
        """The setting in which graphs are built and differentiated."""
        self._users_flags = {id(p): p.requires_grad for p in self._parameters}
        with ExitStack() as stack:
            self._session = stack
            stack.enter_context(held_interrupts())
            stack.enter_context(self._shards.session() if self._shards else nullcontext())
            stack.enter_context(self.replayer.session())
            if self._has_backward_code:
                stack.enter_context(restoring_buffers(self.modules))
            stack.enter_context(full_float32())
            stack.enter_context(recording_gradients())
            stack.enter_context(without_autocast(self.devices[0].type))
            stack.enter_context(exposed(self._chosen, self._parameters))
            try:
                yield
            except RuntimeError as error:
                if "Inference tensors" not in str(error):
                    raise
                raise CamberError(
                    "The model or the loss holds a tensor that was made under inference_mode, "
                    "which autograd cannot use. Make it under no_grad instead, or clone it."
                ) from error

    def run(
        self,
        function: Callable[[Attempt], Result],
        seed: int | None,
        order: int,
        *,
        after: Changes | None = None,
        faster: Overrides | None = None,
    ) -> Run[Result]:
        """Calls `function` in isolation.

        Args:
            order: How often its graph will be differentiated. With 0, parameters start none.
            after: The changes of an earlier run, which this one continues.
            faster: See `overrides.for_order`.
        """
        while True:
            table = overrides.for_order(
                overrides.ANY_ORDER if self._takes_derivatives else order, faster
            )
            attempt = Attempt(table, self._randomness)
            table |= self._watching(attempt)
            with self._shards.swapped() if self._shards else nullcontext():
                result, changes = self._attempt(function, attempt, seed, order, after)
            if not (attempt.is_abandoned or self._randomness.must_repeat):
                break
        if after is None:
            _last_drawn[self._model] = self._randomness.drawn & set(GENERATORS)
        graph = walk(*batches.tensors(result))
        secure(graph)
        if not self._has_backward_code and (attempt.has_hooks or any(map(is_custom, graph))):
            self._has_backward_code = True
            self._session.enter_context(restoring_buffers(self.modules))
        self.linearity.watch(graph, may_have_hooks=attempt.has_hooks)
        if order > 1 or self._takes_derivatives:
            repair(graph)
        return Run(result, graph, changes, bool(self._randomness.drawn), attempt.has_hooks)

    def _attempt(
        self,
        function: Callable[[Attempt], Any],
        attempt: Attempt,
        seed: int | None,
        order: int,
        after: Changes | None,
    ) -> tuple[Any, Changes]:
        isolation, result = Isolation(self.modules, self._generators), None
        attempt.observers.append(isolation)
        try:
            with ExitStack() as stack:
                self._freeze(stack, order)
                stack.enter_context(self._randomness.seeded(seed, isolation.generators))
                stack.enter_context(eager(lambda: attempt.checkpoint()))
                # A cached cast would tie the graphs of different batches together.
                kind, is_on = self.devices[0].type, self._autocast is not None
                stack.enter_context(torch.autocast(kind, self._autocast, is_on, False))
                stack.enter_context(observing(attempt.observers))
                if after is not None:
                    after.apply()
                for module in self.modules:
                    if isinstance(module, DistributedDataParallel):  # It would talk to other ranks.
                        vars(module)["forward"] = module.module
                with Overriding(attempt.overrides):
                    result = function(attempt)
        except BaseException as error:
            # TorchScript turns an exception that passes through it into a RuntimeError.
            if not attempt.is_abandoned or isinstance(error, KeyboardInterrupt):
                raise
        finally:
            for observer in attempt.observers:
                observer.before_writes(isolation.written)
            # These refer back to the attempt, and that cycle would keep graphs alive.
            attempt.overrides.clear()
            attempt.observers.clear()
            attempt.checkpoint = nullcontext
            result, changes = isolation.finish(result)
        return result, changes

    def _freeze(self, stack: ExitStack, order: int) -> None:
        """Builds no graph for other parameters, unless the code itself needs their gradients."""
        wanted = set(map(id, self._chosen.values())) if order else set()
        for parameter in () if self._takes_derivatives or self._reads_flags else self._parameters:
            if parameter.requires_grad and id(parameter) not in wanted:
                self._has_frozen = True
                stack.callback(parameter.requires_grad_(False).requires_grad_)

    def _watching(self, attempt: Attempt) -> Overrides:
        """Overrides that notice what the code does, or hide what camber does."""

        def differentiate(*args: Any, **kwargs: Any) -> Any:
            if not self._takes_derivatives:
                self._takes_derivatives = True
                attempt.restart()
            return torch.autograd.grad(*args, **kwargs)

        def hookable(tensor: Tensor) -> Tensor:
            """The code may expect a graph where camber has frozen the parameters."""
            attempt.has_hooks = True
            is_skipped = isinstance(tensor, nn.Parameter) or not tensor.requires_grad
            return tensor.detach().requires_grad_() if is_skipped else tensor

        def requires_grad(tensor: Tensor) -> bool:
            """An activation's flag would show that camber has frozen parameters."""
            if id(tensor) in self._users_flags:
                return self._users_flags[id(tensor)]
            may_differ = self._has_frozen and not (self._reads_flags or tensor.requires_grad)
            if may_differ and not _caller().startswith(("camber.", "torch.")):
                self._reads_flags = True
                attempt.restart()
            return tensor.requires_grad

        def node_of(tensor: Tensor) -> Any:
            attempt.has_hooks |= tensor.grad_fn is not None  # That is the way to a node's hooks.
            return tensor.grad_fn

        def read(reader: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            for observer in filter(None, (self._shards, *attempt.observers)):
                observer.read(tensor)
                if isinstance(observer, Isolation) and reader in _TO_NUMPY:
                    observer.back_up(tensor)  # The array shares the tensor's memory.
            return reader(tensor, *args, **kwargs)

        return {
            torch.autograd.grad: differentiate,
            Tensor.register_hook: lambda x, hook: hookable(x).register_hook(
                self.linearity.tensor_hook(hook)
            ),
            Tensor.retain_grad: lambda x: hookable(x).retain_grad(),
            overrides.READ_GRAD_FN: node_of,
            overrides.READ_REQUIRES_GRAD: requires_grad,
            **{reader: partial(read, reader) for reader in _READERS},
        }


def _caller() -> str:
    """The module whose code made the call that an override is handling."""
    frames = traceback.walk_stack(inspect.currentframe())
    names = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    return next(name for name in names if name not in (__name__, overrides.__name__))


def spare_from_hooks(attempt: Attempt, tensors: Sequence[Tensor]) -> None:
    """For a loss that runs again. Its first run has put its hooks on the true outputs."""
    register = attempt.overrides[Tensor.register_hook]
    attempt.overrides[Tensor.register_hook] = lambda tensor, hook: register(
        tensor.detach() if any(tensor is spared for spared in tensors) else tensor, hook
    )
