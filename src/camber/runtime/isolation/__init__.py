"""Runs the user's code so that it leaves no trace on the model, the data or the random state."""
