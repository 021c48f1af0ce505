"""Curvature figures while a model trains."""
