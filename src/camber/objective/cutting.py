"""Decides in which pieces a batch is run."""

from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor

from camber.base.memory import require_fit
from camber.objective.evaluation import Evaluator
from camber.objective.experiments import Experiments, Survey
from camber.objective.processor import is_intel_with_avx512
from camber.objective.weighting import Weighting

WORKING_FACTOR = 4
"""A piece at work (cotangents, a second graph, temporaries) takes this many times its graph."""

CACHE_BYTES = 24 * 2**20  # a graph of this size stays in a CPU's last-level cache
_BYTES_FOR_A_TENSOR = 700_000  # of graph, to make the fixed work for one more parameter worthwhile
_WORTH_RESTRIDING = 2**22


@dataclass(frozen=True)
class Plan:
    cuts: tuple[slice, ...]
    survey: Survey
    channels_last: bool = False
    coupling: str | None = None


def even_cuts(samples: int, largest: int) -> tuple[slice, ...]:
    count = -(-samples // largest)
    return tuple(slice(*ends) for ends in pairwise(samples * i // count for i in range(count + 1)))


def require_room_uncut(evaluator: Evaluator, samples: int, sample_bytes: int, cause: str) -> None:
    require_fit(
        f"A batch of {samples} samples",
        2 * samples * sample_bytes,
        f"It cannot be cut into micro-batches, because {cause}. "
        "Use smaller batches, or raise `memory`.",
        budget=evaluator.objective.budget(evaluator.device),
    )


def _fastest_graph(leaves: list[Tensor]) -> int:
    """The bytes of a piece's graph that balance a CPU's cache against the fixed work of a piece."""
    cached = CACHE_BYTES + _BYTES_FOR_A_TENSOR * len(leaves)
    if is_intel_with_avx512():  # a Xeon's last-level cache is slow, so less is gained by it
        cached *= 2
    shared = sum(leaf.nbytes for leaf in leaves)  # each piece pays for these again
    return max(cached, 6 * shared)


def plan(
    evaluator: Evaluator,
    experiments: Experiments,
    weighting: Weighting,
    *,
    per_sample: bool,
    whole: bool,
) -> Plan:
    """Pieces as large as memory and `micro_batch` allow; on a CPU, as large as its cache."""
    objective, samples = evaluator.objective, experiments.samples
    allowed = min(objective.micro_batch or samples, samples)
    survey = experiments.survey(allowed)
    budget = objective.budget(evaluator.device)
    allowed = min(allowed, max(budget // (2 * WORKING_FACTOR * survey.working_bytes + 1), 1))
    window = min(max(allowed, 2), samples)
    size = allowed
    # Cutting changes dropout masks, and an unknown loss would cost a forward pass more to check.
    tuned = evaluator.device.type == "cpu" and not (survey.random or survey.scalar or whole)
    if tuned and survey.weighed:
        size = min(size, max(_fastest_graph(evaluator.leaves) // (survey.sample_bytes + 1), 8))
    if size < samples:
        if whole:
            obstacle: str | None = "its averages are taken over the batch"
        elif survey.scalar and not (survey.weighed or weighting.declared):
            obstacle = "`forward` returns a scalar loss, and `reduction` and `weight` are not given"
        else:
            obstacle = survey.failure or experiments.obstacle(window, size, weighting, survey)
        if obstacle is not None:
            require_room_uncut(evaluator, samples, survey.sample_bytes, obstacle)
            size = samples
    restride = tuned and survey.convolutional and samples * survey.sample_bytes > _WORTH_RESTRIDING
    return Plan(
        even_cuts(samples, size),
        survey,
        restride and experiments.suits_channels_last(min(window, 4)),
        experiments.coupling(window) if per_sample and not survey.scalar else None,
    )
