"""The Laplace approximation. Only `pytorch` touches a model or its graph."""
