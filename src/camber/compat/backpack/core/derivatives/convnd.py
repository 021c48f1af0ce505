"""BackPACK's choice between two algorithms for a convolution's per-sample gradients."""

from contextlib import nullcontext


class weight_jac_t_save_memory(nullcontext[None]):
    """Asks for the algorithm that saves memory. Neither choice changes a result.

    camber has only such an algorithm: it unfolds the input of a few samples at a time.
    """

    def __init__(self, save_memory: bool = True) -> None:
        super().__init__()
