"""Real jobs with camber. Run one from the root, as `python -m examples.NAME`."""
