"""Kernels between data sets."""
