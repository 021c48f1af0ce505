"""Reads and rewrites the traces of JAX functions."""
