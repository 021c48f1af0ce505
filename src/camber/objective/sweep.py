"""Passes over the data: the one loop that every operator and quantity is built on."""

import math
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from camber.base.autocast import without_autocast
from camber.base.errors import CamberError, InvalidArgument, warn
from camber.base.float32 import full_float32
from camber.base.progress import progress_bar
from camber.objective import batches, cutting, parameters, ranks
from camber.objective.batches import Batch
from camber.objective.custom_functions import check_custom_functions
from camber.objective.cutting import Plan
from camber.objective.evaluation import Evaluator, Piece
from camber.objective.experiments import Experiments, describe, remember
from camber.objective.isolation import mix_seed, private_randomness, recording_gradients
from camber.objective.losses.recognition import is_bare
from camber.objective.nodes import kind, walk
from camber.objective.objective import Objective
from camber.objective.precision import coarsest
from camber.objective.ranks import Sums, Tally
from camber.objective.second_order import GradientGraph, check_symmetry
from camber.objective.weighting import Weighting


class Sweep(Evaluator):
    """The passes of one job over an objective's data.

        sweep = Sweep(objective, "label")
        sums = sweep.run(lambda: {"loss": sum(piece.loss.total for piece in sweep.pieces())})
        loss = sums["loss"] * sweep.tally.scale

    Pieces carry totals, as what a mean divides by is known only at the end.

    Args:
        label: What the progress bar shows.
        twice: Whether graphs will be differentiated two times.
        per_sample: Whether the job tells samples apart, so that `Piece.coupling` is needed.
        whole: Never cut a batch.

    Attributes:
        tally: The counts: of this rank during a pass, of all ranks after it.
        needs_order: Whether passes must agree in the order of the samples.
        builds_graphs: Whether pieces have graphs. Values alone need none.
        is_part: Whether the data is a part of a larger whole, so that no target need count.
        largest_piece: The bytes of the largest graph so far.
    """

    def __init__(
        self,
        objective: Objective,
        label: str,
        *,
        twice: bool = False,
        per_sample: bool = False,
        whole: bool = False,
    ) -> None:
        if not isinstance(objective, Objective):
            raise InvalidArgument(
                f"{label} takes a camber.Objective(model, loss, data), "
                f"not a {type(objective).__name__}."
            )
        super().__init__(objective, twice)
        self.label, self.per_sample, self.whole = label, per_sample, whole
        self.needs_order = self.is_part = False
        self.builds_graphs, self._compared = True, False
        self.tally = Tally()
        self.largest_piece = 0
        self._weighting = Weighting(weakref.proxy(self))

    @contextmanager
    def session(self) -> Iterator[None]:
        """The setting in which graphs are built and differentiated."""
        with ExitStack() as stack:
            stack.enter_context(full_float32())
            stack.enter_context(recording_gradients())
            stack.enter_context(private_randomness(self.devices, self.objective.seed % 2**32))
            stack.enter_context(without_autocast(self.device.type))
            stack.enter_context(parameters.exposed(self.all_parameters.values(), self.parameters))
            yield

    def run(self, work: Callable[[], Sums], zeros: Callable[[], Sums] | None = None) -> Sums:
        """Does one pass's `work` in a session, and sums what it returns over the ranks.

        Args:
            zeros: Gives sums of the right shapes, if they are known beforehand. The ranks then
                need a single all-reduce.
        """
        group, self.tally = self.objective.group, Tally()
        with self.failing_together(zeros), self.session():
            sums = work()
        if group is not None:
            sums = sums if zeros else ranks.complete(group, sums, None, self.device)
            sums = self._all_reduce(sums, failed=False)
            self._compare_ranks()
        if not self.is_part:
            self.tally.require_data()
        return sums

    @contextmanager
    def failing_together(self, zeros: Callable[[], Sums] | None = None) -> Iterator[None]:
        """Passes an error on to the other ranks, which wait at the end of their next `run`."""
        try:
            yield
        except Exception as error:
            group = self.objective.group
            if group is not None and zeros is None:
                ranks.complete(group, {}, f"{type(error).__name__}: {error}", self.device)
            elif group is not None and zeros is not None:
                self._all_reduce(zeros(), failed=True)
            raise

    def _compare_ranks(self) -> None:
        """Checks, after the first pass, that an unknown loss adds up over the ranks too."""
        if not self._compared and not is_bare(self.objective.loss):
            with self.session():
                self._weighting.check_ranks()
        self._compared = True

    @cached_property
    def _mark(self) -> int:
        return ranks.checksum(self.leaves)

    def _all_reduce(self, sums: Sums, *, failed: bool) -> Sums:
        group = self.objective.group
        sums, self.tally = ranks.all_reduce(group, sums, self.tally, failed, self._mark, self.like)
        return sums

    def pieces(self, skip: int = 0) -> Generator[Piece, None, None]:
        """This rank's pieces, in order. Call it within `run`.

        Args:
            skip: Leave out the first batches. The caller then sets `tally` to their counts.
        """
        data, description = self.objective.data, describe(self)
        self._weighting.start_pass()
        random = False
        with progress_bar(self.objective.progress, self.label, data.batch_count(), "batch") as bar:
            for index, batch in enumerate(data.read(self.objective.budget(self.device))):
                if index >= skip and batches.count_samples(batch) != 0:
                    for piece in self._cut(batch, index, description):
                        self._admit(piece)
                        random |= piece.random
                        yield piece
                        del piece  # so that its graph is gone before the next is built
                bar.update(1)
        if data.reordered and (random or self.needs_order):
            raise CamberError(
                "The data comes in another order on each pass and is too large to keep, and this "
                "result depends on the order. Turn shuffling off, or raise `memory`."
            )

    def _cut(self, batch: Batch, index: int, description: int) -> Iterator[Piece]:
        samples = batches.count_samples(batch)
        experiments = Experiments(self, description, batch, samples or 1)
        plan, checked = self._plan(experiments, index)
        piece = self._evaluate(batch, index, plan, 0)
        if self.builds_graphs and not experiments.confirm(piece):
            assumed, (plan, checked) = plan, self._plan(experiments, index)
            if (plan.cuts, plan.channels_last) != (assumed.cuts, assumed.channels_last):
                piece = self._evaluate(batch, index, plan, 0)
                experiments.confirm(piece)
        alone = self._is_alone(len(plan.cuts))
        for part in range(len(plan.cuts)):
            piece = self._evaluate(batch, index, plan, part) if part else piece
            if not piece.weighed:
                if not checked:
                    self._weighting.check(piece, [slice(None)], alone=alone)
                self._weighting.weigh(piece)
            piece.overall = Tally().plus(piece.loss) if alone and piece.loss.weight else None
            piece.facts, piece.coupling = experiments.findings, plan.coupling or piece.coupling
            yield piece
            del piece

    def _is_alone(self, pieces: int = 1) -> bool:
        """Whether one piece is all the data."""
        objective = self.objective
        return pieces == objective.data.batch_count() == ranks.world_size(objective.group) == 1

    def _plan(self, experiments: Experiments, index: int) -> tuple[Plan, bool]:
        """How to run a batch, and whether an unknown loss has been checked on it."""
        options = {"per_sample": self.per_sample, "whole": self.whole}
        plan = cutting.plan(self, experiments, self._weighting, **options)
        samples, survey = experiments.samples, plan.survey
        # The loss must add up along this very cut. Its output is small: it is put together.
        if len(plan.cuts) == 1 or survey.weighed or survey.scalar or self.objective.loss is None:
            return plan, False
        runs = []
        for cut in plan.cuts:
            part = batches.take(experiments.batch, samples, cut)
            runs.append(batches.detached(self.forward(part).pair))
        joined = batches.join(runs)
        if joined is not None:
            loss, _ = self.loss_of(joined[0], joined[1], samples, 0)
            whole = Piece(loss, joined[0], experiments.batch, 0, batch_index=index)
            if self._weighting.check(whole, plan.cuts, alone=self._is_alone()):
                return plan, True
        cause = "its loss is not the sum of its parts"
        cutting.require_room_uncut(self, samples, survey.sample_bytes, cause)
        return replace(plan, cuts=(slice(0, samples),)), joined is not None

    def _evaluate(self, batch: Batch, index: int, plan: Plan, part: int) -> Piece:
        if len(plan.cuts) > 1:
            batch = batches.take(batch, plan.cuts[-1].stop, plan.cuts[part])
        seed = mix_seed(self.objective.seed, ranks.rank(self.objective.group), index, part)
        with ExitStack() if self.builds_graphs else parameters.frozen(self.leaves):
            piece = self.piece(batch, seed, channels_last=plan.channels_last)
        piece.batch_index, piece.graph_bytes = index, plan.survey.working_bytes * piece.samples
        return piece

    def _admit(self, piece: Piece) -> None:
        """Checks a piece and counts it."""
        objective, loss = self.objective, piece.loss
        if objective.reduction not in (None, loss.reduction):
            raise InvalidArgument(
                f"reduction={objective.reduction!r}, but the loss is a {loss.reduction}."
            )
        output = loss.output.detach()
        holds_nan = math.isnan(output.sum(dtype=self.dtype)) and bool(output.isnan().any())
        if holds_nan or not math.isfinite(float(loss.total.detach())):
            raise CamberError(
                f"The {'output' if holds_nan else 'loss'} is not finite on batch "
                f"{piece.batch_index} (counted from 0). Look for NaN or infinity in that batch and "
                "in the parameters."
            )
        if self.per_sample and loss.owner is not None:
            piece.coupling = piece.coupling or loss.coupling
        if piece.random and not (objective.is_step or objective.has_warned):
            objective.has_warned = True
            warn(
                "The model draws random numbers (is dropout on?). Results are those of one draw, "
                "fixed by `seed`. Call model.eval() for the deterministic model."
            )
        if objective.new_buffers is None:
            objective.new_buffers = piece.buffers
        piece.offset, self.tally = self.tally.samples, self.tally.plus(loss)
        self.largest_piece = max(self.largest_piece, piece.graph_bytes)

    def require_samples(self, piece: Piece) -> None:
        """Refuses a piece whose samples cannot be told apart, as `coupled` says."""
        piece.loss.owners()
        if piece.coupling and self.objective.coupled == "refuse":
            raise CamberError(
                f"Per-sample results are not defined, as the samples of batch {piece.batch_index} "
                f'affect each other: {piece.coupling}. Pass coupled="approximate" to split the '
                "gradient by row."
            )

    def add_up(self, sums: Sums) -> Sums:
        """A further sum over the ranks, after a pass."""
        tally = self.tally
        try:
            return sums if self.objective.group is None else self._all_reduce(sums, failed=False)
        finally:
            self.tally = tally

    def check_derivatives(self, piece: Piece, *, second: bool) -> None:
        """Refuses custom functions that spoil a Jacobian product or, with `second`, a Hessian.

        It runs once for each structure.
        """

        def rerun() -> Tensor:
            again = self.piece(piece.batch, piece.seed, channels_last=piece.channels_last)
            return again.loss.end

        end = piece.loss.end if second else piece.loss.output
        graph = piece.graph if end is piece.loss.output else walk(end)
        remember(
            piece.facts,
            ("derivatives", second, frozenset(map(type, graph))),
            lambda: check_custom_functions(graph, rerun if second else None, self.leaves),
        )

    def check_second_derivatives(self, piece: Piece, graph: GradientGraph | None = None) -> None:
        """`check_derivatives`, and the Hessian's symmetry, on the gradient's `graph` if given."""

        def check() -> None:
            found = graph or GradientGraph(*piece.loss.start(differentiable=True), self.parameters)
            eps = torch.finfo(coarsest(walk(piece.loss.total))).eps
            check_symmetry(found, self.parameters, kinds, eps)

        self.check_derivatives(piece, second=True)
        kinds = frozenset(map(kind, piece.graph))
        remember(piece.facts, ("symmetry", kinds), check)

    def checked_penalty(self) -> Tensor | None:
        """The penalty, for a job that differentiates it twice."""
        penalty = self.penalty()
        if penalty is not None:
            rerun: Any = self.penalty
            check_custom_functions(walk(penalty), rerun, self.leaves)
        return penalty
