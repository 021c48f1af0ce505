"""Hessian backpropagation (Dangel, Harmeling and Hennig 2020): curvature, module by module."""

from camber.hbp.model_blocks import curvature
from camber.hbp.step import backward_hessian

__all__ = ["backward_hessian", "curvature"]
