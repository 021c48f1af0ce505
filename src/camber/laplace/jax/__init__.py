"""The Laplace approximation for JAX objectives."""
