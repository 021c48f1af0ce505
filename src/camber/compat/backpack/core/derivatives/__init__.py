"""camber reads derivatives from autograd's graph, so there are no classes for layers here."""

from camber.compat.backpack.core.derivatives import convnd

__all__ = ["convnd"]
