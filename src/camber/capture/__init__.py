"""Finds each parameter's uses in a graph, and hands on their gradients as a backward pass goes."""
