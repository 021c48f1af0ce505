"""Everything that knows PyTorch's internals: nodes, saved fields, hooks, decompositions and vjps.

No other package uses a private name of PyTorch. `tests/autograd/test_private_names.py` checks what
each of those names does, so that a change in PyTorch fails a test and does not alter a result.
"""
