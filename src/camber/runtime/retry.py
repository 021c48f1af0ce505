"""Starts a job again with less at once, when a device runs out of memory in spite of the budget."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import torch

from camber.base.errors import warn
from camber.objective.objective import Objective
from camber.runtime.plan import Plan
from camber.runtime.ranks import OutOfMemory

Result = TypeVar("Result")

_HALVINGS_OF_MEMORY = 3


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)


def retrying(objective: Objective, plan: Plan, job: Callable[[Plan], Result]) -> Result:
    """Runs `job` until it fits. The objective keeps the lower limits, so that its jobs agree."""
    attempt = 0
    while True:
        try:
            return job(plan)
        except OutOfMemory as error:
            limit = min(error.samples, plan.micro_batch or error.samples)
            can_split = 1 < error.samples == limit  # More than the limit are a batch that is whole.
            if attempt >= _HALVINGS_OF_MEMORY and not can_split:
                raise
            micro_batch = max(limit // 2, 1)
        # Only here has the error let go of the graphs.
        memory = plan.memory // 2 if attempt < _HALVINGS_OF_MEMORY else plan.memory
        objective.micro_batch, objective.memory = micro_batch, memory
        plan, attempt = replace(plan, micro_batch=micro_batch, memory=memory), attempt + 1
        warn(
            f"The device ran out of memory. This objective goes on with micro_batch={micro_batch} "
            f"and memory={memory:.3g}."
        )
