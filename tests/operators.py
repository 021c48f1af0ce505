"""PyTorch's own operator samples (`op_db`), as functions of their tensors."""

import os
import random
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice

import hypothesis
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

CHOICE = os.environ.get("CAMBER_OPERATORS", "")
"""`all`, or names with commas between them. By default the tests take a few operators."""

_MOST_ENTRIES = 4000
_READ_OTHER_MEMORY = {"as_strided.partial_views", "resize_", "resize_as_"}


@dataclass
class Sample:
    """`function(*tensors)` gives a list of dense tensors."""

    name: str
    function: Callable
    tensors: list


@cache
def _database():
    """The import reseeds PyTorch, freezes `torch.backends` and loads a profile of Hypothesis."""
    profile = hypothesis.settings.get_current_profile_name()
    with torch.random.fork_rng([]), torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
    hypothesis.settings.load_profile(profile)
    return [op for op in op_db if torch.float64 in op.supported_dtypes("cpu")]


def operators(usual, *, drawn, differentiable=True):
    """Those that `CHOICE` names, or else the `usual` ones and some that a fixed seed draws."""
    found = {
        op.full_name: op
        for op in _database()
        if not ("jiterator" in op.name or op.full_name in _READ_OTHER_MEMORY)
        and (op.supports_autograd or not differentiable)
    }
    if CHOICE == "all":
        return list(found.values())
    names = CHOICE.split(",") if CHOICE else [*usual, *random.Random(0).sample([*found], drawn)]
    return [found[name] for name in dict.fromkeys(names)]


def _call(op, leaves, places, structure, *tensors):
    leaves = list(leaves)
    for place, tensor in zip(places, tensors, strict=True):
        leaves[place] = tensor
    args, kwargs = tree_unflatten(leaves, structure)
    # The wrapper keeps a perturbed matrix symmetric or triangular where the operator needs that.
    results = tree_leaves(op.gradcheck_wrapper(op.op, *args, **kwargs))
    return [x.to_dense() for x in results if isinstance(x, torch.Tensor)]


def samples(op, count, wanted=lambda sample: True):
    """At most `count` small, dense samples that are `wanted`. A seed fixes which."""
    found = []
    with torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        inputs = op.sample_inputs("cpu", torch.float64, op.supports_autograd, set_seed=False)
        for number, given in enumerate(islice(inputs, 150)):
            leaves, structure = tree_flatten(((given.input, *given.args), given.kwargs))
            places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
            tensors = [leaves[place] for place in places]
            is_dense = all(x.layout == torch.strided for x in tensors)
            if is_dense and tensors and 0 < tensors[0].numel() <= _MOST_ENTRIES:
                function = partial(_call, op, leaves, places, structure)
                found.append(Sample(f"{op.full_name}[{number}]", function, tensors))
    found = list(filter(wanted, found))
    return random.Random(0).sample(found, min(count, len(found)))


def as_real(tensor):
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return tensor.double()
