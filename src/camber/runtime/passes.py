"""Passes over the data: the one loop that every operator and quantity is built on."""

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from weakref import WeakSet

import torch
from torch import Tensor

from camber.autograd.graph import depends_on, leaf_nodes
from camber.base.errors import CamberError, InvalidArgument, warn
from camber.base.progress import progress_bar
from camber.objective.losses.recognition import is_bare
from camber.objective.objective import Objective
from camber.objective.seeds import mix_seed
from camber.runtime import ranks
from camber.runtime.coupling import find_coupling
from camber.runtime.evaluation import Evaluator
from camber.runtime.forward_pass import Samples
from camber.runtime.isolation.randomness import Randomness
from camber.runtime.losses.combining import Combining, NeedsCounts
from camber.runtime.losses.weighting import Weighting
from camber.runtime.micro_batch import MicroBatch
from camber.runtime.plan import Plan
from camber.runtime.ranks import Counts, OutOfMemory, Ranks, Sums
from camber.runtime.retry import is_out_of_memory
from camber.runtime.splitting import Splitter, obstacle_in
from camber.tracing.trace import Trace

_warned_of_dropout: WeakSet[Objective] = WeakSet()


class Passes:
    """The passes of one job over an objective's data.

        passes = Passes(objective, Plan.of(objective, "label"))
        sums, counts = passes.run(lambda data: {"loss": sum(m.loss.total for m in data)})
        loss = sums["loss"] * counts.scale

    A micro-batch carries its summed loss, as what a mean divides by is known only at the end.

    Args:
        is_part: Whether the data is a part of a larger whole. It may then hold no target that
            counts, and use no chosen parameter.
    """

    def __init__(self, objective: Objective, plan: Plan, *, is_part: bool = False) -> None:
        self.objective, self.plan, self.is_part = objective, plan, is_part
        self.evaluator = Evaluator(objective, plan)
        self.session = self.evaluator.runner.session
        self.ranks = Ranks(objective.group, objective.model, plan.like)
        self.weighting = Weighting(self.evaluator)
        self.splitter = Splitter(self.evaluator, self.weighting)
        self.combining = Combining(self.evaluator, self.splitter)
        self._has_compared_ranks = objective.group is None or is_bare(objective.loss)

    def run(
        self,
        work: Callable[["Pass"], Sums],
        zeros: Callable[[], Sums] | None = None,
        vector: Tensor | None = None,
    ) -> tuple[Sums, Counts]:
        """Makes one pass, and sums what `work` returns over the ranks.

        Args:
            zeros: Gives sums of the right shapes, if they are known beforehand. The ranks then
                need a single all-reduce.
            vector: An argument that must be the same on all ranks.
        """
        current = Pass(self)
        if self.plan.shards is not None:  # Each rank has other entries, and sums may be left over.
            vector = None
            self.plan.shards.exchange.discard_sums()
        if self.objective.loss is None and not self._has_compared_ranks:
            with self.ranks.failing_together(), self.session():
                self.combining.count()
            self.ranks.complete({})  # This raises if another rank has failed.
            self.combining.add_ranks()
        with self.ranks.failing_together(zeros), self.session():
            try:
                sums = work(current)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise OutOfMemory(current.running) from error
                raise
        counts = replace(current.counts, nonlinear=self.evaluator.runner.linearity.fault)
        sums = sums if zeros else self.ranks.complete(sums)
        sums, counts = self.ranks.sum(sums, counts, vector)
        if not self._has_compared_ranks:
            with self.session():
                self.weighting.check_ranks()
            self._has_compared_ranks = True
        if not self.is_part:
            counts.require_data()
            self._require_parameters(counts)
        return sums, counts

    def _require_parameters(self, counts: Counts) -> None:
        if counts.uses_parameters or not self.plan.order or self.objective.is_training_step:
            return
        with self.session():
            penalty = self.evaluator.penalty()
        if penalty is None or not depends_on(penalty, self.plan.leaves):
            first = next(iter(self.plan.parameters))
            raise CamberError(
                "The loss depends on none of the chosen parameters, so all its derivatives would "
                f"be zero. Check `params`, and that the model uses {first} itself: not a copy, and "
                "not under no_grad or detach."
            )


class Pass:
    """One pass over this rank's data. Iterating gives the micro-batches in order.

    Attributes:
        counts: Those of the micro-batches so far.
        running: How many samples the latest micro-batch has.
    """

    def __init__(self, passes: Passes) -> None:
        self.passes, self.objective, self.plan = passes, passes.objective, passes.plan
        self.counts, self.running = Counts(), 1

    def __iter__(self) -> Generator[MicroBatch, None, None]:
        return self.starting_at(0)

    def starting_at(self, first: int) -> Generator[MicroBatch, None, None]:
        """Leaves out the batches before `first`. The caller has set `counts` to theirs."""
        with suppress(NeedsCounts):
            return (yield from self._read(first))
        self.passes.combining.count()
        yield from self._read(first)

    def _read(self, first: int) -> Generator[MicroBatch, None, None]:
        objective, data, is_random = self.objective, self.objective.data, False
        self.passes.weighting.start_pass()
        iterate = partial(
            Randomness(self.passes.evaluator.runner.devices).iterate, seed=self.plan.seed
        )
        with progress_bar(objective.progress, self.plan.label, data.batch_count(), "batch") as bar:
            for index, batch in enumerate(data.read(self.plan.memory, iterate)):
                if index >= first and (samples := Samples.of(batch)).count != 0:
                    for micro_batch in self._micro_batches(samples, index):
                        is_random |= micro_batch.is_random
                        yield micro_batch
                        del micro_batch  # Its graph must be gone before the next is built.
                bar.update(1)
        if data.reordered and (is_random or self.plan.ordered):
            raise CamberError(
                "The data comes in another order on each pass and is too large to keep, and this "
                "result depends on the order. Turn shuffling off, or raise `memory`."
            )

    def _micro_batches(self, samples: Samples, index: int) -> Iterator[MicroBatch]:
        group, weighting = self.objective.group, self.passes.weighting
        is_alone = self.objective.data.batch_count() == ranks.world_size(group) == 1
        count = samples.count or 1
        self.running = min(count, self.plan.micro_batch or count)
        slices, is_checked = self.passes.splitter.split(samples, index, is_alone=is_alone)
        for number, part in enumerate(slices):
            self.running = len(range(count)[part])
            seed = mix_seed(self.plan.seed, ranks.rank(group), index, number)
            micro_batch = self._evaluate(samples.take(part) if len(slices) > 1 else samples, seed)
            micro_batch = replace(micro_batch, batch_index=index, offset=self.counts.samples)
            loss, coupling = micro_batch.loss, micro_batch.coupling
            self.passes.combining.weigh(micro_batch, is_alone=is_alone and len(slices) == 1)
            if not (is_known := loss.is_weighed):
                if not is_checked:
                    weighting.check(micro_batch, None, is_alone=is_alone and len(slices) == 1)
                coupling = weighting.weigh(micro_batch) or coupling
            weighting.require_one_unit(micro_batch, is_known=is_known)
            self._check(micro_batch)
            if self.plan.per_sample and loss.owner is not None:
                micro_batch = replace(micro_batch, coupling=coupling or loss.coupling)
            self.counts = self.counts.plus(
                loss, self.counts.uses_parameters or self._uses_parameters(micro_batch)
            )
            yield micro_batch
            del micro_batch, loss

    def _evaluate(self, samples: Samples, seed: int) -> MicroBatch:
        evaluator, is_split = self.passes.evaluator, samples.whole is not None
        is_traced = is_split or self.plan.per_sample
        forward = evaluator.forward(samples, seed, tracer=Trace if is_traced else None)
        self.passes.splitter.note(forward)
        if is_split and (obstacle := obstacle_in(evaluator, forward)):
            raise CamberError(
                f"The model treats one micro-batch unlike those that were checked: {obstacle}. "
                "Use smaller batches in place of `micro_batch`, or raise `memory`."
            )
        mixing = forward.mixing() if self.plan.per_sample else None
        micro_batch = evaluator.micro_batch(forward, is_proved=self.plan.per_sample and not mixing)
        evaluator.require_fit(forward, micro_batch)
        if not self.plan.per_sample or micro_batch.loss.owner is None:
            return micro_batch
        return replace(micro_batch, coupling=find_coupling(evaluator, forward, mixing))

    def _uses_parameters(self, micro_batch: MicroBatch) -> bool:
        in_graph = leaf_nodes(micro_batch.graph)
        return micro_batch.loss.bypass or any(id(leaf) in in_graph for leaf in self.plan.leaves)

    def _check(self, micro_batch: MicroBatch) -> None:
        objective, loss = self.objective, micro_batch.loss
        if objective.reduction not in (None, loss.reduction):
            raise InvalidArgument(
                f"reduction={objective.reduction!r}, but the loss is a {loss.reduction}."
            )
        # One read, right after the loss has counted its terms, is all that the host waits for.
        output, like = loss.output.detach(), self.plan.like
        sums = output.sum(dtype=like.dtype), loss.total.detach().to(output.device, like.dtype)
        of_output, total = torch.stack(sums).tolist()
        has_nan = math.isnan(of_output) and bool(output.isnan().any())
        if has_nan or not math.isfinite(total):
            raise CamberError(
                f"The {'output' if has_nan else 'loss'} is not finite on batch "
                f"{micro_batch.batch_index} (counted from 0). Look for NaN or infinity in that "
                "batch and in the parameters."
            )
        is_news = not (objective.is_training_step or objective in _warned_of_dropout)
        if micro_batch.is_random and is_news:
            _warned_of_dropout.add(objective)
            warn(
                "The model draws random numbers (is dropout on?). Results are those of one draw, "
                "fixed by `seed`. Call model.eval() for the deterministic model."
            )
