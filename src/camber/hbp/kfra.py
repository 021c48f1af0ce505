"""KFRA (Botev, Ritter and Barber 2017): the averaged recursion without its residuals."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from camber.base.errors import CamberError, InvalidArgument
from camber.base.quantities import KFRA
from camber.hbp.averaged import Averaged
from camber.hbp.chain import Stage
from camber.hbp.factors import Factors, arrangement, output_factor, patches
from camber.hbp.passes import ChainPasses
from camber.hbp.recursion import Message, backpropagate
from camber.linalg.kronecker import KroneckerOperator
from camber.linalg.kronecker.block import KroneckerBlock, Run
from camber.objective.objective import Objective
from camber.runtime.micro_batch import MicroBatch

_PATCH_ENTRIES = 2**22


def kfra(
    objective: Objective, quantity: KFRA, *, backpack_convention: bool = False
) -> KroneckerOperator:
    """The Kronecker operator of `collect(objective, quantity)`, in one pass over whole batches."""
    if quantity.empirical:
        raise InvalidArgument(
            "KFRA passes the loss Hessian backwards and has no empirical form. Use "
            "KFAC(empirical=True)."
        )
    # A backbone that was left out would cost memory for a graph that nobody reads.
    tracks_input = len(objective.layout.shapes) == len(list(objective.model.parameters()))
    passes = ChainPasses(objective, "KFRA", whole_batches=True, tracks_input=tracks_input)

    def factors_of(micro_batch: MicroBatch) -> dict[str, Factors]:
        mask = (
            micro_batch.batch.get("attention_mask")
            if isinstance(micro_batch.batch, Mapping)
            else None
        )
        if isinstance(mask, Tensor) and not mask.all():
            raise CamberError("KFRA's batch averages cannot leave padding out. Use KFLR.")
        rules = KfraRules(
            micro_batch.samples, quantity=quantity, backpack_convention=backpack_convention
        )
        stages, message = passes.chain(micro_batch, rules, "zero")
        return rules.factors(stages, message.hessian)

    summed = passes.summed_factors(
        lambda work: passes.run(lambda data: work(map(factors_of, data)))
    )
    blocks = [factors.block() for factors in summed.values()]
    used = {run.name for block in blocks for run in block.runs}
    for name, parameter in passes.plan.parameters.items():
        if name not in used:
            zeros = passes.plan.like.new_zeros(1, parameter.numel())
            blocks.append(KroneckerBlock(Run(name, 0, parameter.numel()), zeros, None))
    return KroneckerOperator(objective.layout, blocks)


@dataclass(frozen=True)
class KfraRules(Averaged):
    """The averaged rules, with Kronecker factors for every parameter.

    Attributes:
        quantity: The options.
        backpack_convention: Sum over the positions in both factors, as BackPACK does.
    """

    alternative: str = "Use KFLR in place of KFRA: it takes any model."
    quantity: KFRA = field(default_factory=KFRA)
    backpack_convention: bool = False

    def factors(
        self,
        stages: Sequence[Stage],
        loss_hessian: Tensor,
        gradient: Tensor | None = None,
        residual: str = "zero",
    ) -> dict[str, Factors]:
        """One batch's factors, from the (C, C) sum of its samples' loss Hessians.

        A `residual` other than KFRA's own needs the flat `gradient` of the loss.
        """
        for stage in stages:
            own = stage.call.module.parameters(recurse=False) if stage.call else ()
            if not set(map(id, stage.params.values())) <= set(map(id, own)):
                raise CamberError(
                    f"KFRA needs a chain of modules, each used once, but {stage.label} branches, "
                    "reuses a weight or takes one from elsewhere. Use KFLR, which takes any "
                    "model."
                )
        return backpropagate(stages, Message(loss_hessian, gradient), self, residual).blocks

    def parameters(self, stage: Stage, message: Message, residual: str) -> dict[str, Any]:
        layer = stage.layer
        if not stage.params:
            return {}
        if layer is None or stage.output.shape[0] % self.samples:
            return {name: self._unfactored(stage, name, message, residual) for name in stage.params}
        runs = {p is layer.weight: Run(name, 0, p.numel()) for name, p in stage.params.items()}
        pooled = self.backpack_convention or self.quantity.sharing == "reduce"
        groups = getattr(layer, "groups", 1)
        output = output_factor(stage, message.hessian, groups=groups, pooled=pooled)
        if output.shape[-1] > self.quantity.max_factor:
            output = output.diagonal(dim1=-2, dim2=-1).clone()
        weight, bias = runs.get(True), runs.get(False)
        is_joint = weight is not None and bias is not None and self.quantity.bias == "joint"
        found = {} if bias is None or is_joint else {bias.name: Factors(bias, output)}
        if weight is not None:
            inputs, rows = self._input_factor(stage, is_joint)
            partner = bias if is_joint else None
            found[weight.name] = Factors(
                weight, output, inputs, rows, arrangement=arrangement(layer), bias=partner
            )
        return found

    def _input_factor(self, stage: Stage, is_joint: bool) -> tuple[Tensor, int]:
        """A, and the number of rows that it is the mean of."""
        layer, inputs = stage.layer, stage.layer_input
        is_reduced = self.quantity.sharing == "reduce" and not self.backpack_convention
        positions = stage.output.size // self.samples // _channels(layer)
        count = self.samples * (1 if is_reduced or self.backpack_convention else positions)
        if isinstance(layer, nn.Embedding):
            counts = _counts(layer, inputs.reshape(self.samples if is_reduced else 1, -1))
            counts = counts.to(stage.output.wide)
            total = (counts / positions).square() if is_reduced else counts
            return total.sum(0, keepdim=True) / count, count
        step = max(1, _PATCH_ENTRIES // (positions * layer.weight.numel() // _channels(layer)))
        total = torch.zeros((), dtype=stage.output.wide, device=inputs.device)
        for chunk in inputs.split(step * (len(inputs) // self.samples)):
            rows = patches(layer, chunk.to(total))
            rows = rows.unflatten(0, (-1, positions)).mean(1) if is_reduced else rows
            rows = (nn.functional.pad(rows, (0, 1), value=1) if is_joint else rows).transpose(0, 1)
            is_wide = rows.shape[-1] > self.quantity.max_factor
            total = total + (rows.square().sum(1) if is_wide else rows.mT @ rows)
        return total / count, count

    def _unfactored(self, stage: Stage, name: str, message: Message, residual: str) -> Factors:
        """The dense block of a parameter that is no linear map's, or its diagonal."""
        product, leaf = self.matrix_free(stage, name, message, residual), stage.leaves[name]
        is_dense = leaf.size <= self.quantity.max_factor
        places = torch.arange(leaf.size, device=leaf.device)
        columns = (product((places == i).to(leaf.wide)) for i in range(leaf.size))
        block = torch.stack([c if is_dense else c[i].clone() for i, c in enumerate(columns)])
        return Factors(Run(name, 0, leaf.size), block[None])


def _channels(layer: Any) -> int:
    """The outputs at one position."""
    if isinstance(layer, nn.Embedding):
        return layer.embedding_dim
    return layer.out_features if isinstance(layer, nn.Linear) else layer.out_channels


def _counts(layer: nn.Embedding, indices: Tensor) -> Tensor:
    """How often each entry of the table is looked up in each row of `indices`."""
    counts = indices.new_zeros(len(indices), layer.num_embeddings, dtype=torch.long)
    counts.scatter_add_(1, indices.long(), torch.ones_like(indices, dtype=torch.long))
    if layer.padding_idx is not None:
        counts[:, layer.padding_idx] = 0
    return counts
