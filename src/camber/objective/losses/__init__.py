"""Losses as sums of terms, with their Hessians in the model's output."""
