"""The inputs of a linear map, sorted by sample."""

from collections.abc import Callable

from torch import Tensor

from camber.per_sample.workspace import Workspace

ALL = slice(None)


def take(tensor: Tensor, samples: slice) -> Tensor:
    """`tensor[samples]`, without an operation if those are all."""
    count = tensor.shape[0]
    return tensor if samples.indices(count) == (0, count, 1) else tensor[samples]


class Inputs:
    """(N, T, G, I) inputs. Indexing with a slice of the samples gives theirs in the working type.

    Args:
        make: Maps a slice of the samples to their inputs.
        is_copied: Whether `make` takes new memory, as the patches of a convolution do.

    Attributes:
        overlap: Whether they are `Patches` that share most of their entries.
    """

    overlap = False

    def __init__(
        self, make: Callable[[slice], Tensor], shape: tuple[int, ...], *, is_copied: bool
    ) -> None:
        self._make, self.shape, self.is_copied = make, shape, is_copied

    @staticmethod
    def of(tensor: Tensor, like: Tensor) -> "Inputs":
        """Activations in half precision stay so, and are widened a chunk at a time."""
        is_copied = (tensor.dtype, tensor.device) != (like.dtype, like.device)
        is_copied |= len(tensor) > 1 and tensor.stride(0) == 0  # Rows that all samples share.

        def make(samples: slice) -> Tensor:
            rows = take(tensor, samples)
            return rows.to(like) if is_copied else rows

        return Inputs(make, tuple(tensor.shape), is_copied=is_copied)

    def __getitem__(self, samples: slice) -> Tensor:
        return self._make(samples)

    @property
    def entries_each(self) -> int:
        return self.shape[1] * self.shape[2] * self.shape[3]

    @property
    def copied_entries(self) -> int:
        """The new memory that reading one sample's inputs takes."""
        return self.entries_each * self.is_copied

    def chunks(self, workspace: Workspace) -> list[slice]:
        """Slices of the samples in which to read them."""
        return workspace.chunks(self.shape[0], self.copied_entries // 2)
