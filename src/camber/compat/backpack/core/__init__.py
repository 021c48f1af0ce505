"""The one switch that clients take from BackPACK's derivatives of layers."""

from camber.compat.backpack.core import derivatives

__all__ = ["derivatives"]
