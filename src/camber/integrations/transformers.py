"""A `Monitor` for the Hugging Face `Trainer`. It needs the extra `camber[trainer]`."""

import inspect
import traceback
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback

from camber.base.errors import CamberError, warn
from camber.integrations.probe import ProbeCallback

_FILE = "curvature.pt"


class CurvatureCallback(ProbeCallback, TrainerCallback):
    """Logs a `Monitor`'s figures through `Trainer.log`, and resumes with the checkpoint.

    It measures the model's own loss on the first step's data, on all ranks together.

    Args:
        every: The optimizer's steps from one measurement to the next.
        data: Measure on this data, as `Objective` takes it. Each rank brings its shard.
        samples: How many samples of the first step the Hessian takes on each rank. Default: an
            eighth of those in a step, and at least 4. The noise scale takes all. A loss that is
            no mean over its samples keeps its batches whole.
        **options: Keywords of `Monitor`, such as `trace`, and of `Objective`, such as `loss`.
    """

    _trainer: Any = None
    _hook: Any = None

    def __init__(
        self, every: int = 100, *, data: Any = None, samples: int | None = None, **options: Any
    ) -> None:
        super().__init__(every, data=data, samples=samples, **options)

    def on_train_begin(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        self._trainer, checkpoint = _running_trainer()
        self._check_loss()
        self.monitor.history = []
        self._start(context["optimizer"], state.global_step)
        if state.global_step and checkpoint and (file := Path(checkpoint) / _FILE).exists():
            self._load(torch.load(file, "cpu", weights_only=True))
        self._unhook()
        if self._needs_batch:
            self._hook = context["model"].register_forward_pre_hook(self._note, with_kwargs=True)

    def _check_loss(self) -> None:
        trainer = self._trainer
        if trainer.label_smoother is not None or trainer.compute_loss_func is not None:
            if self._data is None:
                raise CamberError(
                    "With label smoothing or a compute_loss_func, the Trainer keeps the labels "
                    "from the model. Pass CurvatureCallback(data=batch, loss=...)."
                )
        elif type(trainer).compute_loss is Trainer.compute_loss:
            return
        if not self._has_own_loss:
            warn(
                "This Trainer computes its loss in a way of its own, and the callback measures the "
                "model's. Pass it `loss` or `forward` if the two differ."
            )

    def _note(self, model: Any, args: Any, inputs: dict[str, Any]) -> None:
        """No callback is given the batch, so it is taken on its way into the model."""
        if torch.is_grad_enabled() and self._needs_batch:
            # That count belongs to a whole step, and would scale the loss of a part of it.
            self._keep({key: x for key, x in inputs.items() if key != "num_items_in_batch"})

    def _unhook(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def on_step_end(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        self._unhook()
        if figures := self._step(context["model"], args.gradient_accumulation_steps):
            is_due = control.should_log  # Any log clears this, and the loss would be left out.
            self._trainer.log(figures)
            control.should_log = is_due

    def on_save(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        folder = Path(args.output_dir) / f"checkpoint-{state.global_step}"
        if args.should_save and folder.is_dir():
            torch.save(self._saved(), folder / _FILE)

    def on_train_end(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        self._unhook()
        self._trainer = self._objectives = None


def _running_trainer() -> tuple[Any, str | None]:
    """The calling `Trainer`, and the checkpoint that it resumes from.

    A callback is told of neither, and could not reach the other callbacks' loggers without it.
    """
    variables = [frame.f_locals for frame, _ in traceback.walk_stack(inspect.currentframe())]
    found = [own for own in variables if isinstance(own.get("self"), Trainer)]
    if not found:
        raise CamberError("CurvatureCallback runs within Trainer.train(). Elsewhere, use Monitor.")
    folders = (own.get("resume_from_checkpoint") for own in found)
    return found[0]["self"], next((str(x) for x in folders if isinstance(x, str | Path)), None)
