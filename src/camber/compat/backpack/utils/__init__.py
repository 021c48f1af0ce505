"""Helpers for flat vectors, Kronecker factors, patches and subsampling."""

from camber.compat.backpack.utils import conv, convert_parameters, kroneckers, subsampling

__all__ = ["conv", "convert_parameters", "kroneckers", "subsampling"]
