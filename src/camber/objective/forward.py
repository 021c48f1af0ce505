"""From a batch to an output and a target."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.distributions import Distribution

from camber.base.errors import CamberError
from camber.objective.batches import Batch, is_graph
from camber.objective.distributions import Parametrized
from camber.objective.losses.causal import CausalLMLoss, require_shifted_labels
from camber.objective.losses.fisher import FisherLoss


def is_encoder_decoder(model: nn.Module) -> bool:
    return bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))


def logits_of(output: Any) -> Any:
    logits = getattr(output, "logits", None)
    return logits if isinstance(logits, Tensor) and not isinstance(output, Distribution) else output


def _default_forward(model: nn.Module, loss: Any, batch: Batch) -> tuple[Any, Any]:
    if isinstance(batch, Mapping):
        # Such a model makes its decoder's inputs from the labels.
        needs_labels = is_encoder_decoder(model) and "decoder_input_ids" not in batch
        keywords = {key: value for key, value in batch.items() if key != "labels" or needs_labels}
        if isinstance(loss, CausalLMLoss):
            require_shifted_labels(model, batch, makes_inputs_from_labels=needs_labels)
        return model(**keywords), batch.get("labels")
    if isinstance(batch, tuple | list) and len(batch) == 2:
        return model(batch[0]), batch[1]
    if is_graph(batch):
        return model(batch), batch.y
    form = type(batch).__name__ + (f" of {len(batch)}" if isinstance(batch, tuple | list) else "")
    raise CamberError(
        f"A batch is a {form}, and neither (x, y) nor a mapping. Say how to run it with "
        "forward=lambda model, batch: (output, target)."
    )


def call_model(model: nn.Module, batch: Batch) -> Any:
    if isinstance(batch, Mapping):
        result = model(**batch)
    else:
        result = model(*batch) if isinstance(batch, tuple | list) else model(batch)
    return result


def _with_optional_target(model: nn.Module, forward: Any, batch: Batch) -> tuple[Any, Any]:
    if forward is not None:
        result = forward(model, batch)
        return result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if isinstance(batch, Tensor) or (isinstance(batch, tuple | list) and len(batch) == 1):
        return logits_of(call_model(model, batch)), None
    output, target = _default_forward(model, None, batch)
    return logits_of(output), target


def run_forward(
    model: nn.Module, loss: Any, forward: Callable[[Any, Any], Any] | None, batch: Batch
) -> tuple[Any, Any]:
    """The output and the target; or, without a `loss`, the loss's value and `None`."""
    if loss is None:
        value = (forward or call_model)(model, batch)
        is_named = isinstance(value, Mapping) and "loss" in value
        value = value["loss"] if is_named else getattr(value, "loss", value)
        is_pair = isinstance(value, tuple) and len(value) == 2 and value[1] is None
        return value if is_pair else (value, None)
    if isinstance(loss, FisherLoss):
        output, target = _with_optional_target(model, forward, batch)
        return loss.taken_apart(output), target
    result = forward(model, batch) if forward else _default_forward(model, loss, batch)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise CamberError(
            f"`forward` must return (output, target), not a {type(result).__name__}. If it "
            "returns the loss itself, pass loss=None."
        )
    takes_tensor = isinstance(loss, CausalLMLoss) or type(loss).__module__.startswith("torch.")
    if takes_tensor and result[1] is None:
        raise CamberError("The batch has no target. A mapping holds it under the key `labels`.")
    output, target = result
    if isinstance(output, Distribution):
        return Parametrized.of(output), target
    logits = logits_of(output) if takes_tensor or forward is None else output
    if logits is not output and isinstance(loss, nn.CrossEntropyLoss) and _by_token(logits, target):
        return logits.flatten(0, 1), target.flatten()
    return logits, target


def _by_token(logits: Tensor, target: Any) -> bool:
    """Whether they are (N, T, C) logits of Hugging Face, where PyTorch expects (N, C, T)."""
    return logits.ndim == 3 and getattr(target, "shape", None) == logits.shape[:2]
