"""What a report is about."""

import base64
import io
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from PIL import Image
from torch import Tensor

from camber.objective import batches
from camber.objective.objective import Objective
from camber.report.findings import Preview

_THUMBNAIL_PIXELS = 96


@dataclass(frozen=True)
class Subject:
    """An objective, with the words to present it.

    Attributes:
        preview: Shows the sample at an index of this rank's data.
        notes: What the reader should know about how the data was read.
        credit: Whose data it is.
    """

    title: str
    objective: Objective
    preview: Callable[[int], Preview]
    notes: list[str] = field(default_factory=list)
    credit: str = ""


def thumbnail(image: Image.Image) -> str:
    """A small PNG, in base64."""
    small, file = image.copy(), io.BytesIO()
    small.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
    small.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def preview_of(objective: Objective, index: int, name: str) -> Preview:
    """The sample at an index of the objective's batches, if those are in memory."""
    for batch in objective.data.kept or ():
        count = batches.count_samples(batch) or 0
        if index < count:
            return preview_in(batch, index, name)
        index -= count
    return Preview(name)


def preview_in(batch: batches.Batch, index: int, name: str) -> Preview:
    """A sample of an `(x, y)` batch, with its target if that is a number, and `x` if an image."""
    match batches.take(batch, batches.count_samples(batch) or 1, [index]):
        case (Tensor() as x, Tensor() as y):
            text = f"target {y.item():.6g}" if y.numel() == 1 else ""
            return Preview(name, text, _picture(x))
    return Preview(name)


def _picture(x: Tensor) -> str | None:
    if x.ndim != 4 or x.shape[:2] not in ((1, 1), (1, 3)) or min(x.shape[2:]) < 4:
        return None
    values = x[0].detach().cpu().float().nan_to_num(0, 0, 0)
    values = (values - values.min()) / (float(values.max() - values.min()) or 1)
    pixels = (255 * values).round().to(torch.uint8).permute(1, 2, 0).squeeze(2)
    return thumbnail(Image.fromarray(pixels.numpy()))
