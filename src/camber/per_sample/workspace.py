"""The type that per-sample work is done in, and how much of it is done at once."""

from dataclasses import dataclass

from torch import Tensor

from camber.runtime.splitting import even_slices

_CHUNKS_IN_THE_BUDGET = 16  # A few chunks are alive at a time, beside the micro-batch's graph.
_CACHED_BYTES, _LARGEST_BYTES = 2**23, 2**26


@dataclass(frozen=True, eq=False)
class Workspace:
    """Tensors that can outgrow the graph, as per-sample gradients can, are made in chunks.

    Attributes:
        like: An empty tensor of the type and on the device of the results.
        memory: The bytes that the job may hold.
    """

    like: Tensor
    memory: int

    def chunk_entries(self, *, cached: bool = False) -> int:
        """Enough for fast kernels or, if `cached`, no more than stays in a CPU's cache."""
        best = _CACHED_BYTES if cached and self.like.is_cpu else _LARGEST_BYTES
        return min(best, self.memory // _CHUNKS_IN_THE_BUDGET) // self.like.element_size()

    def chunks(self, samples: int, entries_each: int, *, cached: bool = True) -> list[slice]:
        """Slices of the samples, of about one size, and each of at least one sample."""
        most = self.chunk_entries(cached=cached) // entries_each if entries_each else samples
        return even_slices(samples, max(most, 1)) if samples else []
