"""Errors, progress, storage and the descriptions of quantities. No framework is imported."""
