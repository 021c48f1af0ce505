"""Kronecker factors: their sums, their eigenbases, and the optax transformation."""
