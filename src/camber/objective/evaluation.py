"""Running the model and the loss on some samples."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from camber.base.errors import CamberError
from camber.objective import batches, parameters
from camber.objective.batched import Hooks
from camber.objective.batches import Batch
from camber.objective.channels_last import with_channels_last
from camber.objective.custom_functions import secure_gradients
from camber.objective.forward import run_forward
from camber.objective.isolation import Buffers, has_drawn, private_randomness, reseed, restored
from camber.objective.kernels import unfused_layer_norm
from camber.objective.losses.base import BatchLoss
from camber.objective.losses.general import GeneralLoss
from camber.objective.losses.given import GivenLoss
from camber.objective.losses.links import find_link
from camber.objective.losses.recognition import Recorder, is_bare, trace_rows
from camber.objective.nodes import Graph, depends_on, is_custom, walk
from camber.objective.padding import noting_masks
from camber.objective.precision import coarsest, summing_dtype
from camber.objective.ranks import Tally
from camber.objective.reordering import pooling_first
from camber.objective.substitutes import OPTIONAL_HOOKS, Substitutes, differentiable
from camber.objective.tensor_hooks import without_new_hooks

if TYPE_CHECKING:
    from camber.objective.objective import Objective

# A graph does not show its hooks. Every way to add one starts with one of these.
_HOOKING = Tensor.register_hook, Tensor.retain_grad, vars(torch._C.TensorBase)["grad_fn"].__get__


@dataclass
class Piece:
    """Some samples of a batch, with the graph of their loss.

    Attributes:
        outputs: What `forward` gave the loss.
        weighed: Whether the loss's reduction and weight are settled.
        random: Whether the model drew random numbers.
        hooks: Whether the user's code has put any on the graph.
        masks: The (N, T) attention masks, if the job asked for them.
        offset: The position of the first sample in this rank's data.
        batch_index: Which batch the samples come from.
        coupling: Why its samples affect each other, if a per-sample job goes on regardless.
        overall: The counts of all the data, if this piece is all of it.
        facts: What has been learnt of this graph's structure, kept between calls.
    """

    loss: BatchLoss
    outputs: Any
    batch: Batch
    seed: int
    channels_last: bool = False
    weighed: bool = True
    random: bool = False
    masks: list[Tensor] = field(default_factory=list)
    offset: int = 0
    batch_index: int = 0
    graph_bytes: int = 0
    coupling: str | None = None
    facts: dict[Any, Any] = field(default_factory=dict)
    buffers: Buffers | None = None
    hooks: Hooks = Hooks.UNKNOWN
    overall: Tally | None = None

    @property
    def samples(self) -> int:
        return self.loss.samples

    @cached_property
    def graph(self) -> Graph:
        """The nodes behind the output."""
        return walk(self.loss.output)

    @cached_property
    def scales_by_sample(self) -> bool:
        """Whether scaling a sample's cotangent scales its gradient, with no underflow."""
        is_linear = self.hooks is Hooks.NONE and not any(map(is_custom, self.graph))
        is_separate = not (self.coupling or self.loss.bypass)
        return is_linear and is_separate and coarsest(self.graph).itemsize >= 4

    def generator(self) -> torch.Generator:
        """For Monte-Carlo draws: the same each time, and unrelated to the dropout masks."""
        return torch.Generator().manual_seed(self.seed ^ 0x5BD1E995)


class Forward(NamedTuple):
    """What one run of the model gives.

    Attributes:
        pair: The output and the target, or the loss and `None`.
        random: Whether it drew random numbers.
        buffers: As it left them, in a step of training.
    """

    pair: tuple[Any, Any]
    random: bool
    buffers: Buffers | None


class _TakesDerivatives(Exception):
    """The model differentiates within its forward pass, as a physics-informed network does."""


def _interrupt(*args: Any, **kwargs: Any) -> None:
    raise _TakesDerivatives


class Evaluator:
    """Runs an objective's model and loss in isolation, in the precision in force when it was made.

    Args:
        twice: Whether graphs will be differentiated two times.

    Attributes:
        like: An empty tensor of the type and on the device of results.
        kernels: Further substitutes, for a job that does not read its graphs.
        finds_masks: Whether pieces note their attention masks.
    """

    def __init__(self, objective: "Objective", twice: bool) -> None:
        self.objective, self.twice, self.finds_masks = objective, twice, False
        self.kernels: Substitutes = {}
        self.all_parameters: dict[str, Tensor] = dict(objective.model.named_parameters())
        self.parameters = parameters.look_up(self.all_parameters, objective.layout)
        self.leaves = list(self.parameters.values())
        self.devices = list({p.device: None for p in self.all_parameters.values()})
        self.device = self.devices[0]
        self.dtype = summing_dtype({parameter.dtype for parameter in self.leaves})
        self.like = torch.empty(0, dtype=self.dtype, device=self.device)
        roots = [m for m in (objective.model, objective.loss) if isinstance(m, nn.Module)]
        self.modules = list({id(m): m for root in roots for m in root.modules()}.values())
        self._takes_derivatives = self._hooks = False
        kind = self.device.type
        self.autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None

    @contextmanager
    def running(self, seed: int) -> Iterator[None]:
        """The setting in which all of the user's code runs. Enter it within a session."""
        with self._isolated(seed), differentiable(twice=self.twice):
            yield

    @contextmanager
    def _isolated(self, seed: int) -> Iterator[None]:
        with ExitStack() as stack:
            if self.objective.data.kept is None:  # a loader is drawing numbers too
                stack.enter_context(private_randomness(self.devices, seed))
            else:
                reseed(self.devices, seed)
            stack.enter_context(restored(self.modules))
            enabled = self.autocast is not None
            # A cached cast would tie the graphs of different batches together.
            stack.enter_context(torch.autocast(self.device.type, self.autocast, enabled, False))
            yield

    def forward(self, batch: Batch, seed: int = 0, extra: Substitutes | None = None) -> Forward:
        """Runs the model, with `extra` substitutes. Call it within a session."""
        objective = self.objective
        batch = batches.private_copy(batches.on_device(batch, self.device))
        with self._isolated(seed), parameters.guarded(self.all_parameters):
            with differentiable(twice=self.twice, extra=extra):
                pair = run_forward(objective.model, objective.loss, objective.forward, batch)
            if len(self.devices) > 1 and objective.forward is None:
                for output in batches.tensors(pair[0])[:1]:  # the target follows it
                    pair = pair[0], batches.on_device(pair[1], output.device)
            return Forward(pair, has_drawn(self.devices, seed), self._buffers())

    def piece(self, batch: Batch, seed: int, *, channels_last: bool = False) -> Piece:
        """The graph of the loss of these samples."""
        with suppress(_TakesDerivatives):
            return self._piece(batch, seed, channels_last)
        # Every derivative that camber takes is then one order higher.
        self.twice = self._takes_derivatives = True
        return self._piece(batch, seed, channels_last)

    def _piece(self, batch: Batch, seed: int, channels_last: bool) -> Piece:
        recorder, model = Recorder(), self.objective.model
        extra = with_channels_last(self.kernels) if channels_last else dict(self.kernels)
        extra |= {function: partial(self._note_hook, function) for function in _HOOKING}
        if self._takes_derivatives:
            extra[F.layer_norm] = unfused_layer_norm
        else:
            extra[torch.autograd.grad] = _interrupt
        if self.objective.loss is None:
            extra |= recorder.substitutes()
        masks: list[Tensor] = []
        with (
            noting_masks(model, batch, masks) if self.finds_masks else nullcontext(),
            pooling_first(self.modules) if channels_last else nullcontext(),
        ):
            (outputs, target), random, buffers = self.forward(batch, seed, extra)
        samples = batches.count_samples(batch, outputs) or batches.count_samples(outputs) or 1
        if self.objective.loss is None:
            loss, weighed = self._given_loss(outputs, samples, recorder)
        else:
            loss, weighed = self.loss_of(outputs, target, samples, seed)
        piece = Piece(loss, outputs, batch, seed, channels_last, weighed, random, masks)
        piece.buffers, piece.hooks = buffers, Hooks.SEEN if self._hooks else Hooks.NONE
        secure_gradients(piece.graph)
        return piece

    def _note_hook(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        self._hooks = True
        return OPTIONAL_HOOKS.get(function, function)(*args, **kwargs)

    def _buffers(self) -> Buffers | None:
        if not self.objective.is_step:
            return None
        return [
            (module, name, buffer)
            for module in self.modules
            for name, buffer in module.named_buffers(recurse=False)
        ]

    def _given_loss(self, value: Any, samples: int, recorder: Recorder) -> tuple[BatchLoss, bool]:
        loss = GivenLoss(value, samples, recorder.weight())
        known = recorder.source_of(value)
        if known is not None:
            loss.weigh(known[0].reduction, known[0].weight)
        return loss, known is not None

    def _call_loss(
        self, outputs: Any, target: Any, seed: int, extra: Substitutes | None = None
    ) -> tuple[Tensor, Recorder]:
        recorder, loss = Recorder(), self.objective.loss
        assert loss is not None
        with ExitStack() as stack:
            if not is_bare(loss):
                stack.enter_context(self._isolated(seed))
                # The GGN needs the loss's Hessian, even where it does not need the model's.
                stack.enter_context(differentiable(twice=True, extra=extra))
            stack.enter_context(recorder)
            value = loss(outputs, target)
        self._hooks |= not recorder.called.isdisjoint(_HOOKING)
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = (
                f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            )
            raise CamberError(
                f'The loss must return a scalar tensor, not {found}. Use reduction="mean" or '
                '"sum", or pass loss=None and return one value per sample from `forward`.'
            )
        if not is_bare(loss):
            secure_gradients(walk(value))
        return (value if value.ndim == 0 else value.reshape(())), recorder

    def loss_of(self, outputs: Any, target: Any, samples: int, seed: int) -> tuple[BatchLoss, bool]:
        """The loss of an output, and whether its reduction and weight are known."""

        def evaluate(outputs: Any, target: Any) -> tuple[Tensor, float | None]:
            extra = without_new_hooks(batches.tensors(outputs))
            value, recorder = self._call_loss(outputs, target, seed, extra)
            return value, recorder.weight()

        if (
            isinstance(outputs, Tensor)
            and outputs.is_floating_point()
            and not outputs.requires_grad
        ):
            # A graph, however short, shows what the loss does to the output.
            outputs = outputs.detach().requires_grad_().view_as(outputs)
        versions = [tensor._version for tensor in batches.tensors(outputs)]
        value, recorder = self._call_loss(outputs, target, seed)
        if versions != [tensor._version for tensor in batches.tensors(outputs)]:
            raise CamberError(
                "The loss writes to the model's output in place, so there is no output left to "
                "differentiate it at. Use an operation that makes a new tensor there."
            )

        def general() -> GeneralLoss:
            loss = GeneralLoss(
                evaluate, outputs, target, samples, value, recorder.weight(), self.leaves
            )
            loss.link = find_link(loss.output, recorder.called)
            return loss

        source = recorder.source_of(value)
        if source is not None and isinstance(outputs, Tensor):
            known, others = source
            with self.running(seed) if known.output is not outputs else ExitStack():
                rearranged, owner = trace_rows(
                    self.objective.loss, outputs, target, known.output, samples
                )
            if rearranged:
                known.samples, known.owner = samples, owner
                known.bypass = any(depends_on(other, self.leaves) for other in others)
                if not recorder.only_rearranged:  # its weights or targets may depend on the batch
                    known.as_function = general()
                return known, recorder.only_rearranged
        return general(), False

    def penalty(self) -> Tensor | None:
        """The penalty, with its graph."""
        if self.objective.penalty is None:
            return None
        with self.running(self.objective.seed % 2**32):
            value = torch.as_tensor(
                self.objective.penalty(self.objective.model), device=self.device
            )
        if value.numel() != 1 or not bool(value.isfinite()):
            raise CamberError(f"The penalty must be one finite number, not {value.detach()}.")
        secure_gradients(walk(value))
        return value.reshape(())
