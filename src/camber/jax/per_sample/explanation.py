"""`explain`: how each parameter's per-sample quantities are computed."""

from camber.base.explanation import Explanation, Path, summary
from camber.base.float32 import in_full_float32
from camber.jax.objective import Objective, passes_of
from camber.jax.per_sample.capture import uses_of

_FORMED = "its gradient is formed for each sample"


@in_full_float32
def explain(objective: Objective) -> Explanation:
    """Tells, for each parameter, how its per-sample quantities are computed and at what cost.

    It reads the trace of the first batch.

    Returns:
        A dict from dotted path to an entry with `.fast`, `.rule` and `.cost`. It prints as a table.
    """
    passes = passes_of(objective)
    _, batch = next(iter(passes.data))
    obstacle = passes.obstacle(batch)
    model = passes.functions.model(batch, None if obstacle else 1)
    found, explanation = uses_of(model, len(passes.params), "losses"), Explanation()
    for leaf, name in enumerate(passes.layout.shapes):
        if leaf in found.obstacles:
            path = Path(False, found.obstacles[leaf], f"{_FORMED}; no Kronecker factors")
        elif leaf not in found.labels:
            path = Path(True, "unused", "none: its results are zero")
        elif obstacle:
            path = Path(False, summary(found.labels[leaf]), f"{_FORMED}, from the whole batch")
        else:
            path = Path(True, summary(found.labels[leaf]), "shares one backward pass")
        explanation[name] = path
    notes = [f"An exact GGN quantity takes {model.program.output_size:,} backward passes."]
    if obstacle:
        notes.append(f"Batches stay whole: {obstacle}.")
    explanation.notes = tuple(notes)
    return explanation
