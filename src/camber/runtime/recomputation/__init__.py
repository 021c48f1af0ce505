"""Trades time for memory: a graph forgets its saved tensors, and recomputes them block by block.

What is run again is not the user's code, but the ATen operations that it ran. So a block may fill
a cache, write to buffers or branch on values, and its graph remains PyTorch's own.
"""
