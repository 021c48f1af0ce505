"""Eigenvalues, traces, spectral densities and linear systems, from products with an operator."""
