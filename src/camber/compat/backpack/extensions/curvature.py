"""The curvature matrices that `HBP` can approximate."""

from typing import ClassVar


class Curvature:
    """Values of `curv_type`. They differ in what becomes of a layer's own second derivative.

    Attributes:
        HESSIAN: It is kept.
        GGN: It is dropped.
        PCH_ABS: Its negative entries change sign (a positive-curvature Hessian, Chen et al. 2018).
        PCH_CLIP: Its negative entries become zero.
    """

    HESSIAN, GGN, PCH_ABS, PCH_CLIP = "hessian", "ggn", "pch-abs", "pch-clip"
    CHOICES: ClassVar = [HESSIAN, GGN, PCH_CLIP, PCH_ABS]
