"""Steps in before the user's own backward pass.

`Tensor.backward`, `autograd.backward` and `autograd.grad` all end in one function. A hook within
the pass would come too late: it sees neither the whole loss, nor the tensors that are freed.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

_autograd: Any = torch.autograd


def backward_function() -> Callable[..., Any]:
    """It takes (roots, cotangents, keep_graph, create_graph, inputs), and then options."""
    return _autograd._engine_run_backward


def set_backward_function(function: Callable[..., Any]) -> None:
    _autograd._engine_run_backward = function


@contextmanager
def running_backward_with(function: Callable[..., Any]) -> Iterator[None]:
    before = backward_function()
    set_backward_function(function)
    try:
        yield
    finally:
        set_backward_function(before)


def pass_keeps_graph() -> bool:
    """Whether the backward pass that is running has `retain_graph=True`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()
