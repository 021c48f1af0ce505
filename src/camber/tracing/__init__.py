"""Follows the axis of the samples through a forward pass, to prove that they stay apart."""
