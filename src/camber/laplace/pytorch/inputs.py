"""From what `predict` is given to an objective whose output is the one to linearise."""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributions as D, nn
from torch.utils.data import DataLoader, Dataset

from camber.base.errors import CamberError, InvalidArgument
from camber.curvature.outputs import output_of, outputs_only, side_by_side
from camber.laplace.likelihood import BERNOULLI, DISTRIBUTION, SOFTMAX, Likelihood, matching
from camber.laplace.predictor import Inputs
from camber.laplace.pytorch import densities
from camber.laplace.pytorch.logits import LinkInputs
from camber.laplace.pytorch.reading import probe
from camber.laplace.selection import places_of
from camber.objective.data import Data
from camber.objective.forward import call_model, logits_of
from camber.objective.objective import Objective, variant

_CLASSES: dict[type, str] = {
    D.Categorical: SOFTMAX,
    D.OneHotCategorical: SOFTMAX,
    D.Bernoulli: BERNOULLI,
}


def _on_inputs(model: nn.Module, batch: Any) -> tuple[Any, None]:
    """A mapping keeps its labels, from which an encoder-decoder makes its decoder's inputs."""
    return logits_of(call_model(model, batch)), None


def of_model_input(train: Objective, likelihood: Likelihood, x: Any) -> Objective:
    """An objective with the settings of `train`, that calls the model on `x`."""
    if isinstance(x, DataLoader | Dataset):
        raise InvalidArgument("For a DataLoader, pass camber.Objective(model, loss, loader).")
    if likelihood.model_axis is None:
        raise InvalidArgument(
            "The training loss does not read what the model itself returns, so its input is not "
            "enough. Pass an Objective with the same `forward` and loss."
        )
    data = Data(dict(x) if isinstance(x, Mapping) else x, single_batch=True, has_forward=True)
    if likelihood.kind == DISTRIBUTION:
        return variant(train, data=data, forward=_on_inputs)
    return variant(train, data=data, forward=None, loss=None)


def of_objective(objective: Objective, likelihood: Likelihood, outputs: Any = None) -> Inputs:
    objective, kind, split = variant(objective, group=None, penalty=None), likelihood.kind, None
    if kind == DISTRIBUTION:
        objective = densities.with_fisher_loss(objective)
        example = probe(objective).example
        assert example is not None
        kind = _CLASSES.get(example[0].family, kind)
        split = partial(densities.split, *example) if outputs is None else None
        axis: int | None = -1
    elif objective.forward is None and likelihood.model_axis is not None:
        axis = likelihood.model_axis
    else:
        likelihood = matching(probe(objective).likelihood, likelihood)
        axis = likelihood.axis
    if axis is None:
        raise CamberError(
            "The loss reads only some classes of the output, or changes it first. Have `forward` "
            "return the logits that the loss takes."
        )

    def read(batch: Any) -> Tensor:
        links = LinkInputs() if likelihood.has_link else None
        with links or nullcontext():
            output = side_by_side(output_of(objective, batch), batch)
        output = links.before(output, kind) if links else output
        output = output if output.ndim else output[None]  # One sample, after `squeeze()`.
        return output if outputs is None else choose(output, outputs, axis)

    return Inputs(outputs_only(objective, read), kind, axis, split)


def choose(output: Tensor, outputs: Any, axis: int) -> Tensor:
    for dim, places in places_of(outputs, tuple(output.shape), axis).items():
        if places.ndim:
            output = output.index_select(dim, torch.from_numpy(places).to(output.device))
        else:
            output = output.select(dim, int(places))
    return output
