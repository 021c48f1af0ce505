"""A backward pass as the chain of stages that Hessian backpropagation takes."""

from camber.base.errors import CamberError
from camber.compat.backpack.backward_pass import BackwardPass
from camber.hbp.chain import Stage, find_stages
from camber.hbp.derivatives import Port
from camber.hbp.passes import loss_derivatives
from camber.hbp.recursion import Message


def chain_of(found: BackwardPass, residual: str) -> tuple[list[Stage], Port, Message]:
    """The stages, their end, and the message there, whose Hessian is a product."""
    if len(found.loss.parts) > 1:
        raise CamberError(
            "Hessian backpropagation starts from one loss, and this is a sum of several. Use KFLR "
            "or GGNMP, which take any."
        )
    term = found.loss.parts[0]
    end, hessian, gradient = loss_derivatives(term.loss, residual)
    names = {m: name for visit in found.models for name, m in visit.module.named_modules()}
    for visit in found.visits:
        visit.name = names.get(visit.module, "")
    message = Message(
        lambda tangent: term.factor * hessian(tangent),
        None if residual == "zero" else term.factor * gradient,
    )
    return find_stages(list(found.visits), None, end, found.parameters), end, message
