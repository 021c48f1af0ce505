"""The interface and the scalings of BackPACK 1.7 (Dangel, Kunstner and Hennig 2020).

The batch loss is r Σₙ ℓₙ, with r = 1 for a sum and one over the number of terms for a mean. Unlike
in the rest of camber, r is inside every per-sample result: gₙ = r ∇ℓₙ, so the gₙ sum to `.grad`.
"""

from camber.compat.backpack import context, core, custom_module, extensions, hessianfree, utils
from camber.compat.backpack.context import backpack
from camber.compat.backpack.recording import disable, extend, memory_cleanup
from camber.compat.backpack.unreduced_loss import extend_with_access_unreduced_loss

__all__ = [
    "backpack",
    "context",
    "core",
    "custom_module",
    "disable",
    "extend",
    "extend_with_access_unreduced_loss",
    "extensions",
    "hessianfree",
    "memory_cleanup",
    "utils",
]
