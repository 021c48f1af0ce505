"""The loop over the data: the plan, micro-batches, isolation of the user's code, and ranks."""
