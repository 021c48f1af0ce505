"""What the user asked for: a model, data, parameters and a loss. It holds no state of a run."""
