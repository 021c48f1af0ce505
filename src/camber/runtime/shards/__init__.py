"""Models under `fully_shard`: no rank holds all of the weights, or a whole vector."""
