"""Products with Jacobians, the Hessian and the GGN, on a graph that exists already."""

from camber.compat.backpack.hessianfree import ggnvp, hvp, lop, rop

__all__ = ["ggnvp", "hvp", "lop", "rop"]
