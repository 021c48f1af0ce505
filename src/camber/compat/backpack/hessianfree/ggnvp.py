"""Products with the GGN (Schraudolph 2002)."""

from torch import Tensor, nn

from camber.compat.backpack.hessianfree.hvp import hessian_vector_product
from camber.compat.backpack.hessianfree.lop import L_op, Tensors, as_list
from camber.compat.backpack.hessianfree.rop import R_op


def ggn_vector_product(
    loss: Tensor, output: Tensor, model: nn.Module, v: Tensors
) -> tuple[Tensor, ...]:
    """The GGN, split at `output`, times `v`: one tensor for each trainable parameter."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return ggn_vector_product_from_plist(loss, output, trainable, v)


def ggn_vector_product_from_plist(
    loss: Tensor, output: Tensor, plist: Tensors, v: Tensors
) -> tuple[Tensor, ...]:
    """The same for a list of parameters."""
    parameters = as_list(plist)
    curved = hessian_vector_product(loss, output, R_op(output, parameters, v))
    return L_op(output, parameters, curved)
