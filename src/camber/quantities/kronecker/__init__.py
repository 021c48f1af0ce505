"""Kronecker factors: where they lie, how they accumulate, and the operator that they make."""
