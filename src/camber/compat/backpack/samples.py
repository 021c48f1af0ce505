"""How many samples a recorded call had, and where they lie.

BackPACK's users keep the samples along axis 0 of what a model takes and returns. Within the
model they may lie anywhere: `rows` or the engine finds them there.
"""

import torch
from torch import Tensor, nn

from camber.autograd.tensors import uniform, widened
from camber.autograd.vjp import gradients
from camber.base.errors import CamberError
from camber.compat.backpack.recording import Visit


def _stated_axis(module: nn.Module, index: int) -> int:
    """PyTorch's sequence layers say where the samples lie in each of their results."""
    if isinstance(module, nn.RNNBase) and index:
        return 1
    if isinstance(module, nn.TransformerEncoder | nn.TransformerDecoder):
        module = module.layers[0]
    if isinstance(module, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
        module = module.self_attn
    is_sequential = isinstance(module, nn.RNNBase | nn.MultiheadAttention | nn.Transformer)
    return int(is_sequential and not index and not module.batch_first)


def count_samples(visit: Visit) -> int:
    """The rows of the output, or those of the input if the output folds further axes into them."""
    axis = _stated_axis(visit.module, 0)
    given = next((tensor.shape for tensor in visit.inputs if tensor.ndim), None)
    rows = next((tensor.shape[axis] for tensor in visit.results if tensor.ndim > axis), None)
    if given and given[0] and not axis:
        is_sequence_first = given[0] > 1 and given[1:2] == (rows,)
        if rows is None or (rows % given[0] == 0 and not is_sequence_first):
            return given[0]
    if not rows:
        raise CamberError(
            f"{type(visit.module).__name__} neither took nor returned a batch. Pass it tensors "
            "with the samples along axis 0."
        )
    return rows


def sample_axis(visit: Visit, index: int, samples: int) -> int | None:
    """The axis of one of a call's results that runs over these samples, if there is one."""
    result, axis = visit.results[index], _stated_axis(visit.module, index)
    if result.grad_fn is None or result.ndim <= axis or not result.numel():
        return None
    rows = result.shape[axis]
    is_folded = visit.is_outermost and rows % samples == 0 and count_samples(visit) == samples
    return axis if rows == samples or is_folded else None


def trace_owners(output: Tensor, sources: list[tuple[Tensor, int]], samples: int) -> Tensor:
    """(R,) the sample that each row of `output` was computed from.

    It takes Jacobian-vector products from the `sources`, each given with its axis of samples. For
    each bit, the tangents of the samples whose number has that bit change sign. A row belongs to
    such a sample if its product then changes sign too.
    """
    tensors = [tensor for tensor, _ in sources]
    cotangent = torch.zeros_like(output, requires_grad=True)
    transposed = gradients([output], tensors, [cotangent], create_graph=True)
    generator = torch.Generator().manual_seed(0)
    probes = [1 + uniform(t.shape, t, generator) for t in tensors]

    def jvp(signs: Tensor) -> Tensor:
        tangents = []
        for probe, (_, axis) in zip(probes, sources, strict=True):
            by_row = signs.repeat_interleave(probe.shape[axis] // samples).to(probe)
            tangents.append((probe.movedim(axis, -1) * by_row).movedim(-1, axis))
        return widened(gradients(transposed, [cotangent], tangents)[0].reshape(len(output), -1))

    plain = jvp(torch.ones(samples, device="cpu"))
    owner = torch.zeros(len(output), dtype=torch.long, device=output.device)
    is_clear = True
    for bit in range((samples - 1).bit_length()):
        signed = jvp(1 - 2 * (torch.arange(samples, device="cpu") >> bit & 1))
        kept, flipped = (signed == plain).all(1), (signed == -plain).all(1)
        is_clear &= bool((kept | flipped).all())
        owner += (flipped & ~kept).long() << bit
    if not is_clear or int(owner.max()) >= samples:
        raise CamberError(
            f"The rows of the loss's input, of shape {tuple(output.shape)}, do not each come from "
            f"one of the {samples} samples. Give the loss the samples along axis 0."
        )
    return owner
