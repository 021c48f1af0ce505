"""Momentum in its three forms. Each keeps one tensor in the parameter's state."""

from torch import Tensor

from camber.optim.step import Slot


def heavy_ball(slot: Slot, direction: Tensor) -> Tensor:
    """b ← μb + direction, as in `torch.optim.SGD`."""
    momentum = slot.options["momentum"]
    if not momentum:
        slot.state.pop("momentum_buffer", None)
        return direction
    if "momentum_buffer" in slot.state:
        direction = direction.add(slot.state["momentum_buffer"], alpha=momentum)
    slot.state["momentum_buffer"] = direction
    return direction


def nesterov(slot: Slot, direction: Tensor) -> Tensor:
    """The direction plus μb, with the b of `heavy_ball`."""
    return direction.add(heavy_ball(slot, direction), alpha=slot.options["momentum"])


def average(slot: Slot, gradient: Tensor) -> Tensor:
    """The moving average of the gradients, corrected for its start at zero as in Adam."""
    momentum = slot.options["momentum"]
    # Adam's correction uses a power of μ. Summing the weights stays right when μ has a schedule.
    weight = 1 + momentum * slot.state.get("momentum_weight", 0.0)
    slot.state["momentum_weight"] = weight
    return heavy_ball(slot, gradient) / weight
