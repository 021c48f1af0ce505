"""Influence for JAX objectives."""
