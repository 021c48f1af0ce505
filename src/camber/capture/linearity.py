"""The parameters in which the output is piecewise linear. Their Hessian block is the GGN's."""

from functools import reduce
from operator import or_

from camber.autograd.graph import BATCH_NORMS, REARRANGEMENTS, Node, is_complex, kind, saved
from camber.capture.routes import Router

_WINDOWS = """
    AvgPool{0}D AdaptiveAvgPool{0}D AdaptiveMaxPool{0}D MaxPool{0}DWithIndices ReflectionPad{0}D
    ReplicationPad{0}D UpsampleNearest{0}D UpsampleNearestExact{0}D
"""
_OTHERS = """
    Abs Add Amax Amin AsStrided Cat Clamp ClampMax ClampMin Col2Im ConstantPadNd Cumsum Embedding
    Expand Flip Gather Hardtanh Im2Col Index IndexSelect LeakyRelu MaskedFill Max Maximum Mean Min
    Minimum NativeDropout Neg PixelShuffle Relu Repeat Roll Rsub Split SplitWithSizes Stack Sub Sum
    Threshold Unbind Unfold UpsampleBicubic2D UpsampleBilinear2D UpsampleLinear1D
    UpsampleTrilinear3D Where
"""
_PIECEWISE_LINEAR = REARRANGEMENTS.union(
    _OTHERS.split(), *(_WINDOWS.format(n).split() for n in "123")
)

# The two operands of each product. A batch norm that does not train is one of input and weight.
_PRODUCTS = {
    **dict.fromkeys(["Mul", "Mm", "Bmm", "Mv", "Convolution", "PreluKernel", *BATCH_NORMS], (0, 1)),
    **dict.fromkeys(["Addmm", "Addmv"], (1, 2)),
}


def _curved(node: Node, inputs: list[int]) -> int:
    """Those of the parameters behind the inputs in which the node is curved. All are bit sets."""
    name = kind(node)
    if is_complex(node):
        return reduce(or_, inputs)
    if name in _PIECEWISE_LINEAR:
        return 0
    if name in ("NativeLayerNorm", "NativeGroupNorm") or (
        name in BATCH_NORMS and saved(node, "training")
    ):
        return inputs[0]
    if name in _PRODUCTS:
        first, second = _PRODUCTS[name]
        return inputs[first] & inputs[second] if len(inputs) > second else 0
    if name == "Div":
        return inputs[1] if len(inputs) > 1 else 0
    return reduce(or_, inputs)


def piecewise_linear(router: Router) -> set[str]:
    bits = {name: 1 << index for index, name in enumerate(router.leaves)}
    behind = {node: bits[name] for name, node in router.leaves.items()}
    waiting = {
        node: sum(source is not None for source, _ in inputs)
        for node, inputs in router.graph.items()
    }
    ready, curved = [node for node, count in waiting.items() if not count], 0
    while ready:
        node = ready.pop()
        if inputs := [behind.get(source, 0) for source, _ in router.graph[node]]:
            behind[node] = reduce(or_, inputs)
            curved |= _curved(node, inputs)
        for consumer, _, _ in router.consumers.get(node, ()):
            waiting[consumer] -= 1
            if not waiting[consumer]:
                ready.append(consumer)
    return {name for name, bit in bits.items() if not curved & bit}
