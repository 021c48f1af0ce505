"""Passes that read each sample's output, and the tangent kernel."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from camber.base.errors import CamberError
from camber.base.float32 import in_full_float32
from camber.base.memory import require_fit
from camber.jax.model import Batch, Model
from camber.jax.objective import Objective, passes_of
from camber.jax.passes import Passes
from camber.jax.per_sample.capture import Capture
from camber.jax.per_sample.columns import unit_columns
from camber.jax.per_sample.factored import Gradients
from camber.jax.per_sample.pairs import pairwise
from camber.jax.trees import Leaves


def by_output(objective: Objective) -> Passes:
    """The objective's passes, without the mean over samples."""
    return replace(passes_of(objective, reads_loss=False), reads_output=True, divisor=1)


def outputs_per_sample(passes: Passes, batch: Batch) -> int:
    """C. It refuses an output that does not have the samples on its first axis."""
    program = passes.functions.model(batch).program
    shapes = [kind.shape for kind in program.output_types]
    # Further axes may be folded into the first, if the trace shows that it is sample by sample.
    is_proved = not passes.obstacle(batch)
    if not shapes or not (is_proved or all(shape[:1] == (batch.size,) for shape in shapes)):
        raise CamberError(
            f"apply must return real arrays with the {batch.size} samples on axis 0, but their "
            f"shapes are {shapes}. Transpose them, and leave out what belongs to no sample."
        )
    return program.output_size // batch.size


def _jacobians(model: Model, params: Leaves, batch: Batch) -> Gradients:
    capture = Capture(model, params, batch, "own output")
    columns = unit_columns(capture.output)
    return capture.gradients(columns.at(jnp.arange(columns.count)).left).compact()


@in_full_float32
def ntk(objectives: list[Objective], outputs: str) -> jax.Array:
    """`camber.ntk` for one objective or two."""
    sides = list(map(by_output, objectives))
    sides[0].require_same_model(sides[-1])
    widths = {outputs_per_sample(passes, batch) for passes in sides for _, batch in passes.data}
    if len(widths) > 1 and outputs != "full":
        raise CamberError(
            f"outputs={outputs!r} needs the same number of outputs for all samples, but they have "
            f'{sorted(widths)}. Pad the batches to one length, or use outputs="full".'
        )
    for passes in sides:
        passes.require_independent("ntk")
        passes.require_parameters()
    width = max(widths)
    entries = {"full": width**2, "diagonal": width, "trace": 1}[outputs]
    size = 2 * sides[0].data.samples * sides[-1].data.samples * entries * sides[0].dtype.itemsize
    require_fit(
        "The kernel", size, 'Use fewer samples, or outputs="trace".', device=sides[0].device
    )
    return pairwise(_jacobians, sides[0], sides[1] if sides[1:] else None, outputs)
