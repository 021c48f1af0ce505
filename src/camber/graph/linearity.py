"""The parameters in which the output is piecewise linear. Their Hessian block is the GGN's."""

from camber.graph.routes import Router
from camber.objective.nodes import REARRANGEMENTS, Node, is_complex, kind

_PIECEWISE_LINEAR = REARRANGEMENTS | {
    "Add", "Sub", "Rsub", "Neg", "Sum", "Mean", "Cumsum", "Cat", "Stack", "Split", "SplitWithSizes",
    "Unbind", "Expand", "Repeat", "Flip", "Roll", "AsStrided", "Index", "IndexSelect", "Gather",
    "Embedding", "MaskedFill", "Where", "Relu", "LeakyRelu", "Threshold", "Hardtanh", "Clamp",
    "ClampMin", "ClampMax", "Abs", "Max", "Min", "Amax", "Amin", "Maximum", "Minimum",
    "NativeDropout", "ConstantPadNd", "PixelShuffle", "Im2Col", "Col2Im", "Unfold",
}  # fmt: skip
_LINEAR_FAMILIES = (
    "MaxPool",
    "AvgPool",
    "AdaptiveAvgPool",
    "AdaptiveMaxPool",
    "Upsample",
    "ReflectionPad",
    "ReplicationPad",
)
_PRODUCTS = {
    "Mul": (0, 1), "Mm": (0, 1), "Bmm": (0, 1), "Mv": (0, 1), "Addmm": (1, 2), "Addmv": (1, 2),
    "Convolution": (0, 1), "PreluKernel": (0, 1),
    "NativeBatchNorm": (0, 1), "CudnnBatchNorm": (0, 1),
}  # fmt: skip
_AFFINE_AFTER_NORMALISING = ("NativeLayerNorm", "NativeGroupNorm")


def _curved(node: Node, inputs: list[int]) -> int:
    """Those of the parameters behind the inputs (as bit sets) in which the node is curved."""
    name = kind(node)
    if is_complex(node):
        return _union(inputs)
    if name in _PIECEWISE_LINEAR or name.startswith(_LINEAR_FAMILIES):
        return 0
    if name in _AFFINE_AFTER_NORMALISING or (
        "BatchNorm" in name and getattr(node, "_saved_training", True)
    ):
        return inputs[0]
    if name in _PRODUCTS:
        first, second = _PRODUCTS[name]
        return inputs[first] & inputs[second] if len(inputs) > second else 0
    if name == "Div":
        return inputs[1] if len(inputs) > 1 else 0
    return _union(inputs)


def _union(sets: list[int]) -> int:
    union = 0
    for bits in sets:
        union |= bits
    return union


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
        inputs = [behind.get(source, 0) for source, _ in router.graph[node]]
        if inputs:
            behind[node] = _union(inputs)
            curved |= _curved(node, inputs)
        for consumer, _, _ in router.consumers.get(node, ()):
            waiting[consumer] -= 1
            if not waiting[consumer]:
                ready.append(consumer)
    return {name for name, bit in bits.items() if not curved & bit}
