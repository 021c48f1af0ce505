"""The per-sample gradients of a PyTorch objective, as a `Source` for influence."""
