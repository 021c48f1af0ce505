"""Evaluates the loss of a micro-batch, and finds out how it adds up over samples and batches."""
