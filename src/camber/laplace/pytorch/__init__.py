"""What a Laplace approximation needs of a PyTorch model."""
