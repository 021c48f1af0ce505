"""KFRA (Botev, Ritter and Barber 2017): batch-averaged Hessian backpropagation of the GGN."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from camber.base.errors import CamberError, InvalidArgument
from camber.base.quantities import KFRA
from camber.hbp.averaged import Averaged
from camber.hbp.chain import Stage
from camber.hbp.factors import Factors, arrangement, input_factor, output_factor
from camber.hbp.passes import ChainPasses
from camber.hbp.recursion import Message, backpropagate
from camber.linalg.kronecker import KroneckerOperator
from camber.linalg.kronecker.block import KroneckerBlock, Run
from camber.objective.objective import Objective
from camber.runtime.micro_batch import MicroBatch


def kfra(
    objective: Objective, quantity: KFRA, *, backpack_convention: bool = False
) -> KroneckerOperator:
    """The Kronecker operator of `collect(objective, quantity)`, in one pass over whole batches."""
    if quantity.empirical:
        raise InvalidArgument(
            "KFRA passes the loss Hessian backwards and has no empirical form. Use "
            "KFAC(empirical=True)."
        )
    # With the input in the graph, a skip connection that starts there shows. But for a subset of
    # the parameters, that would build the graph of a whole frozen backbone.
    tracks_input = len(objective.layout.shapes) == len(list(objective.model.parameters()))
    passes = ChainPasses(
        objective, "KFRA", whole_batches=True, tracks_input=tracks_input, refuses_padding=True
    )

    def factors_of(micro_batch: MicroBatch) -> dict[str, Factors]:
        rules = KfraRules(
            micro_batch.samples, quantity=quantity, backpack_convention=backpack_convention
        )
        stages, message = passes.chain(micro_batch, rules, "zero")
        return rules.factors(stages, message.hessian)

    summed = passes.summed_blocks(lambda work: passes.run(lambda data: work(map(factors_of, data))))
    blocks = list(summed.values())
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
        quantity: The options that the user chose.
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

        KFRA drops the residuals. Any other `residual` needs the flat `gradient` of the loss.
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
        if not stage.is_layer_over(self.samples):
            return {name: self._unfactored(stage, name, message, residual) for name in stage.params}
        runs = {p is layer.weight: Run(name, 0, p.numel()) for name, p in stage.params.items()}
        pooled = self.backpack_convention or self.quantity.sharing == "reduce"
        groups, widest = getattr(layer, "groups", 1), self.quantity.max_factor
        output = output_factor(stage, message.hessian, groups=groups, pooled=pooled)
        if output.shape[-1] > widest:
            output = output.diagonal(dim1=-2, dim2=-1).clone()
        weight, bias = runs.get(True), runs.get(False)
        is_joint = weight is not None and bias is not None and self.quantity.bias == "joint"
        found = {} if bias is None or is_joint else {bias.name: Factors(bias, output)}
        if weight is not None:
            sharing = "backpack" if self.backpack_convention else self.quantity.sharing
            inputs = input_factor(stage, self.samples, sharing, with_bias=is_joint, widest=widest)
            partner = bias if is_joint else None
            found[weight.name] = Factors(
                weight, output, inputs, arrangement(layer), partner, widest
            )
        return found

    def _unfactored(self, stage: Stage, name: str, message: Message, residual: str) -> Factors:
        """The dense block, or else the diagonal, of a parameter without Kronecker structure."""
        product, leaf = self.matrix_free(stage, name, message, residual), stage.leaves[name]
        is_dense = leaf.size <= self.quantity.max_factor
        places = torch.arange(leaf.size, device=leaf.device)
        columns = (product((places == i).to(leaf.wide)) for i in range(leaf.size))
        block = torch.stack([c if is_dense else c[i].clone() for i, c in enumerate(columns)])
        return Factors(Run(name, 0, leaf.size), block[None])
