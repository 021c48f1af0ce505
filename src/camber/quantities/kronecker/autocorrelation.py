"""Σ a aᵀ over the patches of a 3 × 3 convolution that keeps its image's size, without patches.

If the kernel also visited the ring of positions around the image, it would meet every pair of
pixels in every way. The block of two kernel entries would then depend on their offset alone, and be
the image's autocorrelation there: 15 products of channels in place of 81, and the same work as a
weight's gradient. The ring's patches hold one edge of the image each, and are taken off again.
"""

from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional as F

from camber.graph.chunking import chunk_entries
from camber.graph.forms import Inputs
from camber.graph.patches import Patches, Window
from camber.graph.row_sums import summed_products
from camber.objective import onednn
from camber.objective.cutting import even_cuts

_SHORTEST_SIDE = 7  # of an image; in a smaller one, the ring is most of the work
_FEWEST_ENTRIES = 2**16  # of all images; with fewer, the calls cost more than they save
_ROWS_FOR_A_CHANNEL = 4  # with fewer, writing the blocks is most of the work
_LONGEST_SUM = 2**15  # pixels; a longer one loses digits
_LEAST_SHARE = 1 / 8  # of a channel's Σ x²; a smaller remainder has lost digits too


def autocorrelation_pays(inputs: Inputs) -> bool:
    """Whether `add_by_autocorrelation` applies, and is the fastest way."""
    if not (isinstance(inputs, Patches) and inputs.overlap and onednn.is_preferred()):
        return False
    images, sides = inputs.images, inputs.window.positions
    (samples, positions, _, _), channels = inputs.shape, images.shape[2]
    return (
        inputs.window == Window((3, 3), (1, 1), (1, 1), (1, 1), sides, 1, False)
        and min(sides) >= _SHORTEST_SIDE
        and positions <= _LONGEST_SUM
        and images.numel() > _FEWEST_ENTRIES
        and 3 <= channels <= samples * positions // _ROWS_FOR_A_CHANNEL
        and onednn.accepts(images)
    )


def add_by_autocorrelation(total: Tensor, patches: Patches) -> None:
    """`add_outer_products` for all the patches."""
    samples, positions, _, _ = patches.shape
    affordable = chunk_entries(total, cached=True) // (2 * patches.source_entries)
    for part in even_cuts(samples, max(min(affordable, _LONGEST_SUM // positions), 1)):
        _add(total[0], patches.images[part, 0], patches.window)


def _add(total: Tensor, images: Tensor, window: Window) -> None:
    images = images.contiguous(memory_format=torch.channels_last)
    channels = images.shape[1]
    table, ring = _autocorrelation(images), list(_ring(images.movedim(1, -1)))

    whole = table[:, 2, 2].diagonal()
    kept = whole.repeat(3, 3, 1)
    for entries, moments in ring:
        kept[entries] -= moments.diagonal().view(3, channels)
    # A channel that is active on an edge alone has such rows. They are summed directly.
    cancelled = (kept < _LEAST_SHARE * whole).flatten().nonzero()[:, 0]
    rows, columns = total[cancelled], total[:, cancelled]

    blocks = total.view(3, 3, channels, 3, 3, channels)
    for i, j in product(range(3), range(3)):
        blocks[i, j] += table[:, 2 - i : 5 - i, 2 - j : 5 - j]
    for entries, moments in ring:
        blocks[*entries, :, *entries] -= moments.view(3, channels, 3, channels)
    if len(cancelled):
        direct = _direct_rows(images, window, cancelled)
        total[cancelled], total[:, cancelled] = rows + direct, columns + direct.T


def _autocorrelation(images: Tensor) -> Tensor:
    """(C, 5, 5, C): entry (c, 2 + i, 2 + j, d) is Σ x[c, h, w] x[d, h + i, w + j]."""
    pair = [images, F.pad(images, (0, 0, 0, 2))]
    half = onednn.kernel_gradient(pair, (3, 5), (1, 1), (0, 2), (1, 1)).movedim(1, -1)
    opposite = half.flip(1, 2).transpose(0, 3)
    return torch.cat([opposite[:, :2], (opposite[:, 2:] + half[:, :1]) / 2, half[:, 1:]], 1)


def _ring(pixels: Tensor) -> Iterator[tuple[tuple[int | slice, int | slice], Tensor]]:
    """For each edge of (N, H, W, C) pixels, the kernel's entries that meet it, and their Σ a aᵀ."""
    every = slice(None)
    for entries, edge, beyond in (
        ((2, every), pixels[:, 0], 2),  # the top and the bottom take the corners
        ((0, every), pixels[:, -1], 2),
        ((every, 2), pixels[:, :, 0], 1),
        ((every, 0), pixels[:, :, -1], 1),
    ):
        lines = F.pad(edge, (0, 0, beyond, beyond)).unfold(1, 3, 1).mT.flatten(2).flatten(0, 1)
        yield entries, summed_products(lines, lines)


def _direct_rows(images: Tensor, window: Window, chosen: Tensor) -> Tensor:
    """These rows of Σ a aᵀ: the weight's gradient, with those entries of a as the cotangents."""
    patches, channels = window.slide(images)[:, :, :, 0], images.shape[1]
    rows = []
    for some in chosen.split(onednn.REGISTER):  # one size, as oneDNN compiles a kernel for each
        i, j, channel = torch.unravel_index(
            F.pad(some, (0, onednn.REGISTER - len(some))), (3, 3, channels)
        )
        pair = [patches[..., i, j, channel].contiguous().movedim(-1, 1), images]
        found = onednn.kernel_gradient(pair, (3, 3), (1, 1), (1, 1), (1, 1))
        rows.append(found.movedim(1, -1).flatten(1)[: len(some)])
    return torch.cat(rows)
