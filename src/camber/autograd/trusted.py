"""The built-in nodes whose derivatives need no check at run time.

For each kind below, `tests/autograd/test_operator_samples.py` shows on PyTorch's own samples that
its second derivative is right (after `second_order.repair`), and that `torch.vmap` batches its
backward rightly. Any other kind is checked or looped over, so a new operation makes camber slower
and not wrong.
"""

from collections.abc import Collection, Iterable

from camber.autograd.graph import BATCH_NORMS, REARRANGEMENTS, Node, kind, saved
from camber.base.errors import CamberError

_MOVING = """
    AccumulateGrad AsStrided Cat ConstantPadNd CopySlices CopyBackwards Embedding Expand Flip
    Gather Index IndexPut IndexSelect IndexAdd MaskedFill Repeat Scatter ScatterAdd Split
    SplitWithSizes Stack Tril Triu Unbind UnsafeSplit Where
"""
_ELEMENTWISE = """
    Abs Add Addcdiv Addcmul Clamp ClampMax ClampMin Cos Cosh Div Elu Erf Exp Gelu Hardtanh
    LeakyRelu Log Log1P LogSigmoid Maximum Minimum Mul NativeDropout Neg Pow Reciprocal Relu Rsqrt
    Rsub Sigmoid Sgn Sign Silu Sin Sinh Softplus Sqrt Sub Tanh Threshold
"""
_LAYERS = """
    Addmm Addmv AdaptiveAvgPool2D AvgPool2D Baddbmm Bmm Convolution Dot MaxPool2DWithIndices Mm Mv
    NativeBatchNorm NativeLayerNorm
"""
_REDUCTIONS = """
    Amax BinaryCrossEntropyWithLogits Cumsum LogSoftmax Logsumexp Max Mean MseLoss NllLoss NllLoss2D
    SafeSoftmax Softmax Sum Var
"""
# In the graph of a gradient, a fused backward kernel is a node of its own.
_BACKWARD = """
    AdaptiveAvgPool2DBackward AvgPool2DBackward ConvolutionBackward EluBackward
    EmbeddingDenseBackward GeluBackward HardtanhBackward LeakyReluBackward LogSigmoidBackward
    LogSoftmaxBackwardData MaxPool2DWithIndicesBackward MseLossBackward NativeBatchNormBackward
    NativeDropoutBackward NativeLayerNormBackward NllLoss2DBackward NllLossBackward SelectBackward
    SigmoidBackward SliceBackward SoftmaxBackwardData SoftplusBackward TanhBackward
    ThresholdBackward
"""
_NORMS = ("NativeLayerNorm", "NativeGroupNorm", "FusedRmsNorm")
_ANY_ORDER = {"InChunks (custom)"}
TRUSTED = REARRANGEMENTS.union(
    f"{_MOVING} {_ELEMENTWISE} {_LAYERS} {_REDUCTIONS} {_BACKWARD}".split()
)


def untrusted(nodes: Iterable[Node]) -> set[str]:
    """The kinds among the nodes that are not listed."""
    return set(map(kind, nodes)) - TRUSTED


def fused_norms(nodes: Iterable[Node]) -> set[str]:
    """These take their statistics for constants in their third derivative."""
    return {
        kind(node)
        for node in nodes
        if kind(node) in _NORMS or (kind(node) in BATCH_NORMS and saved(node, "training"))
    }


def doubt_of_third(kinds: set[str]) -> str:
    return f"PyTorch's third derivative of {', '.join(sorted(kinds))} is not known to be right."


def require_third_derivative(nodes: Collection[Node]) -> None:
    if doubtful := fused_norms(nodes) | (untrusted(nodes) - _ANY_ORDER):
        raise CamberError(doubt_of_third(doubtful))
