"""A `Monitor` for Lightning. It needs the extra `camber[lightning]`."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Callback

from camber.base.errors import CamberError
from camber.integrations.probe import ProbeCallback


class CurvatureCallback(ProbeCallback, Callback):
    """Logs a `Monitor`'s figures to the trainer's loggers, and resumes with the checkpoint.

    It measures the loss of `training_step` on the first step's data, on all ranks together.
    What that logs meanwhile is dropped, and what it writes to the module is undone.

    Args:
        every: The optimizer's steps from one measurement to the next.
        data: Measure on this data, as `Objective` takes it. Each rank brings its shard.
        samples: How many samples of the first step the Hessian takes on each rank. Default: an
            eighth of those in a step, and at least 4. The noise scale takes all. A loss that is
            no mean over its samples keeps its batches whole.
        **options: Keywords of `Monitor`, such as `trace`, and of `Objective`. Under manual
            optimization, `loss` or `forward` must stand in for `training_step`.
    """

    _seen_step = 0

    def __init__(
        self, every: int = 100, *, data: Any = None, samples: int | None = None, **options: Any
    ) -> None:
        super().__init__(every, data=data, samples=samples, **options)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if not (module.automatic_optimization or self._has_own_loss):
            raise CamberError(
                "Under manual optimization, training_step takes the step itself, so it cannot be "
                "measured. Pass CurvatureCallback(forward=lambda module, batch: loss)."
            )
        optimizer = trainer.optimizers[0] if len(trainer.optimizers) == 1 else None
        self._start(optimizer, trainer.global_step)
        self._seen_step = trainer.global_step

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        if self._needs_batch:
            self._keep(batch)

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int
    ) -> None:
        if trainer.global_step == self._seen_step:  # The gradient is still being accumulated.
            return
        step, self._seen_step = self._seen_step, trainer.global_step
        with trainer.precision_plugin.train_step_context():
            figures = self._step(module, trainer.accumulate_grad_batches, _training_loss)
        if figures:
            # `module.log` would pass on only those steps that `log_every_n_steps` picks.
            for logger in trainer.loggers:
                logger.log_metrics(figures, step=step)
            trainer.callback_metrics.update(
                {n: torch.tensor(x, device="cpu") for n, x in figures.items()}
            )

    def state_dict(self) -> dict[str, Any]:
        return self._saved()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._load(state_dict)


def _training_loss(module: Any, batch: Any) -> Any:
    """It runs in isolation, which takes the silent loggers away again."""
    vars(module).update(log=_ignore, log_dict=_ignore)
    takes_index = len(inspect.signature(module.training_step).parameters) > 1
    result = module.training_step(batch, *([0] if takes_index else []))
    return result["loss"] if isinstance(result, Mapping) else result


def _ignore(*args: Any, **kwargs: Any) -> None:
    return None
