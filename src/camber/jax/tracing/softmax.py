"""Rewrites softmaxes and sigmoids so that their derivatives stay accurate when they saturate.

Differentiating the usual formulas gives terms such as p − p² or p − 1. For a confident prediction,
p rounds to 1 and nothing of them is left. The formulas here compute the same functions, but treat
the largest logit apart from the others, so their derivatives contain only the small probabilities.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr

from camber.jax.tracing.graph import (
    CHECKPOINTS,
    CUSTOM_JVP,
    Graph,
    Op,
    bodies,
    derivative_rule,
    flatten,
    parameter,
    rule_inputs,
    trace,
)
from camber.jax.trees import is_real, widen

Axes = tuple[int, ...]
_VIEWS = ("convert_element_type", "reshape", "rev", "slice", "squeeze", "transpose")
_CONTROL_FLOW = ("scan", "cond", *CHECKPOINTS)


def masked(logits: jax.Array, mask: jax.Array | None) -> jax.Array:
    return widen(logits if mask is None else jnp.where(mask, logits, -jnp.inf))


def largest(logits: jax.Array, axes: Axes) -> jax.Array:
    """True at the first of the largest entries along `axes`, in the shape of `logits`."""
    logits = jax.lax.stop_gradient(logits)
    shape = [size if axis in axes else 1 for axis, size in enumerate(logits.shape)]
    count = math.prod(shape)
    index = jnp.arange(count).reshape(shape)
    is_top = logits == logits.max(axes, keepdims=True)
    return index == jnp.where(is_top, index, count).min(axes, keepdims=True)


def _split(logits: jax.Array, axes: Axes) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Where the largest logit is, the gaps to it, and log Σ exp(gaps) with `axes` kept."""
    top = largest(logits, axes)
    gaps = jnp.where(top, 0, logits - jnp.where(top, logits, 0).sum(axes, keepdims=True))
    others = jnp.exp(jnp.where(top | (logits == -jnp.inf), -jnp.inf, gaps))
    return top, gaps, jnp.log1p(others.sum(axes, keepdims=True))


# The next three functions take `shifted`, the argument of the user's exp, and `logits`, the same
# before any maximum was subtracted. `like` is the shape and dtype of the result.


def logsumexp(shifted: Any, logits: Any, mask: Any = None, *, axes: Axes, like: Any) -> jax.Array:
    top, _, rest = _split(masked(logits, mask), axes)
    total = jnp.where(top, masked(shifted, mask), 0).sum(axes, keepdims=True) + rest
    return total.reshape(like.shape).astype(like.dtype)


def log_softmax(shifted: Any, logits: Any, mask: Any = None, *, axes: Axes, like: Any) -> jax.Array:
    _, gaps, rest = _split(masked(logits, mask), axes)
    return (gaps - rest).astype(like.dtype)


def softmax(shifted: Any, logits: Any, *, axes: Axes, like: Any) -> jax.Array:
    _, gaps, rest = _split(widen(logits), axes)
    return jnp.exp(gaps - rest).astype(like.dtype)


def logaddexp(x: Any, y: Any, own_x: Any, own_y: Any) -> jax.Array:
    """log(eˣ + eʸ). The last two arguments repeat the first two; see `_Rewriter.rewritten`."""
    first = x >= y
    gap = jnp.where(first, own_y - own_x, own_x - own_y)
    gap = jnp.where(jnp.isinf(x) & (x == y), -jnp.inf, gap)
    return jnp.where(first, x, y) + jnp.log1p(jnp.exp(gap))


def softplus(x: Any, own_x: Any) -> jax.Array:
    return logaddexp(x, 0, own_x, 0)


def log_sigmoid(x: Any, own_x: Any) -> jax.Array:
    return -softplus(-x, -own_x)


@jax.custom_jvp
def sigmoid(x: jax.Array) -> jax.Array:
    return jax.lax.logistic(x)


@sigmoid.defjvp
def _sigmoid_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    value = sigmoid(primals[0])
    return value, value * sigmoid(-primals[0]) * tangents[0]


def stabilised(graph: Graph) -> Graph:
    """The same function, with every softmax, sigmoid and log-sum-exp in its accurate form."""
    return _Rewriter(_with_shared_views(graph)).rewritten()


class _Rewriter:
    """Recognises the functions by the operations that they consist of, whoever wrote them."""

    def __init__(self, graph: Graph, nested: bool = True) -> None:
        self.graph, self.types, self.nested = graph, list(graph.types), nested
        self.producers = {i: op for op in graph.ops for i in op.outputs}

    def rewritten(self) -> Graph:
        """The graph with its matches replaced.

        In logsumexp(z) − z[label], the largest logit gets the cotangents 1, −1 and a tiny
        remainder. The first two must be added first. So the remainder is computed from z itself
        (a replacement's `own` inputs), and every other use of z reads a copy.
        """
        matches = [
            self._match(op) or (_inside(op, self.types) if self.nested else op, ())
            for op in self.graph.ops
        ]
        owned = {op.inputs[k] for op, own in matches for k in own}
        copies: dict[int, int] = {}
        ops = []
        for op, own in matches:
            for k, i in enumerate(op.inputs):
                if i in owned and k not in own and i not in copies:
                    copies[i] = len(self.types)
                    self.types.append(self.types[i])
                    ops.append(Op("camber copy", (i,), (copies[i],), function=_copy))
            inputs = tuple(i if k in own else copies.get(i, i) for k, i in enumerate(op.inputs))
            ops.append(op if inputs == op.inputs else replace(op, inputs=inputs))
        return replace(self.graph, ops=ops, types=self.types)

    def _match(self, op: Op) -> tuple[Op, tuple[int, ...]] | None:
        """The replacement of `op`, and the positions of its own inputs."""
        if len(op.outputs) != 1 or not is_real(like := self.types[op.outputs[0]]):
            return None

        def new(function: Callable[..., Any], *inputs: int, **params: Any) -> Op:
            return Op(f"camber {function.__name__}", inputs, op.outputs, params, function=function)

        def over_axes(function: Callable[..., Any], found: Any) -> tuple[Op, tuple[int, ...]]:
            shifted, axes, mask = found
            logits = self._unshifted(shifted, axes)
            return new(function, shifted, logits, *mask, axes=axes, like=like), (1,)

        if op.name == "logistic":
            return new(sigmoid, *op.inputs), ()
        if op.name in CUSTOM_JVP and _is_logaddexp(op, self.types):
            return new(logaddexp, *op.inputs, *op.inputs), (2, 3)
        if op.name == "log1p" and (exp := self._made_by(op.inputs[0], "exp")):
            return new(softplus, *exp.inputs, *exp.inputs), (1,)
        if found := self._softmax(op):
            return over_axes(softmax, found)
        if op.name == "sub" and (log := self._made_by(self._uncast(op.inputs[1], True), "log")):
            found = self._sum_of_exps(log.inputs[0])
            if found and (found[0], ()) == (op.inputs[0], found[2]) and self._fits(op, found):
                return over_axes(log_softmax, found)
        if op.name != "log":
            return None
        if found := self._sum_of_exps(op.inputs[0]):
            return over_axes(logsumexp, found)
        source = self.producers.get(op.inputs[0])
        if source and (found := self._softmax(source)):
            return over_axes(log_softmax, found)
        if source and source.name == "logistic":
            return new(log_sigmoid, *source.inputs, *source.inputs), (1,)
        if source and source.name == "add":
            for one, other in (source.inputs, source.inputs[::-1]):
                exp = self._made_by(other, "exp")
                if exp and self._is_constant(one, 1) and self.types[other].shape == like.shape:
                    return new(softplus, *exp.inputs, *exp.inputs), (1,)
        return None

    def _made_by(self, value: int, *names: str) -> Op | None:
        op = self.producers.get(value)
        return op if op is not None and op.name in names else None

    def _uncast(self, value: int, reshaped: bool = False) -> int:
        """The value before changes of precision and, if `reshaped`, of its axes of length 1."""
        names = ("convert_element_type", *(("broadcast_in_dim", "reshape") * reshaped))
        while op := self._made_by(value, *names):
            before, after = self.types[op.inputs[0]], self.types[value]
            if not is_real(before) or before.size != after.size or op.params.get("dimensions"):
                break
            value = op.inputs[0]
        return value

    def _is_constant(self, value: int, number: float) -> bool:
        while op := self._made_by(value, "broadcast_in_dim", "convert_element_type"):
            value = op.inputs[0]
        scalar = self.graph.literals.get(value, self.graph.captured.get(value))
        if scalar is None or isinstance(scalar, jax.Array) or self.types[value].shape:
            return False
        return bool(np.asarray(scalar) == number)

    def _sum_of_exps(self, value: int) -> tuple[int, Axes, tuple[int, ...]] | None:
        """For Σ exp(z), perhaps over a mask: z, the axes of the sum, and the mask if any."""
        value = self._uncast(value, reshaped=True)
        if absolute := self._made_by(value, "abs"):
            value = self._uncast(absolute.inputs[0], reshaped=True)
        if not (total := self._made_by(value, "reduce_sum")):
            return None
        terms = self._uncast(total.inputs[0])
        mask: tuple[int, ...] = ()
        select = self._made_by(terms, "select_n")
        if select and len(select.inputs) == 3 and self._is_constant(select.inputs[1], 0):
            terms, mask = self._uncast(select.inputs[2]), select.inputs[:1]
        exp = self._made_by(terms, "exp")
        if not exp or not is_real(self.types[terms]) or not self.types[terms].size:
            return None
        return exp.inputs[0], tuple(map(int, total.params["axes"])), mask

    def _softmax(self, op: Op) -> tuple[int, Axes, tuple[int, ...]] | None:
        """For exp(z) / Σ exp(z): as `_sum_of_exps`."""
        exp = self._made_by(op.inputs[0], "exp") if op.name == "div" else None
        found = self._sum_of_exps(op.inputs[1]) if exp else None
        if exp and found and found[0] == exp.inputs[0] and self._fits(op, found):
            return None if found[2] else found
        return None

    def _fits(self, op: Op, found: tuple[int, Axes, tuple[int, ...]]) -> bool:
        """Whether each entry of the first operand meets the sum over its own row."""
        shape = self.types[found[0]].shape
        kept = tuple(1 if axis in found[1] else size for axis, size in enumerate(shape))
        return self.types[op.inputs[1]].shape in ((), kept)

    def _unshifted(self, value: int, axes: Axes) -> int:
        """z, if the value is z minus something that is constant along `axes`; else the value."""
        if shift := self._made_by(value, "sub"):
            logits, offset = (self.types[i].shape for i in shift.inputs)
            if logits == self.types[value].shape and all(offset[a] == 1 for a in axes if offset):
                return shift.inputs[0]
        return value


def _copy(array: jax.Array) -> jax.Array:
    """The same value, whose cotangents are summed on their own.

    The selection keeps XLA from reordering that sum, which it does across a plain copy.
    """
    constant = jax.lax.stop_gradient(array)
    return jnp.where(jnp.isnan(constant), constant, array)


def _with_shared_views(graph: Graph) -> Graph:
    """The graph with repeats of a slice or a reshape merged, so that `z[:, 0]` is one value."""
    first: dict[Any, int] = {}
    same: dict[int, int] = {}
    ops = []
    for op in graph.ops:
        inputs = tuple(same.get(i, i) for i in op.inputs)
        ops.append(op if inputs == op.inputs else replace(op, inputs=inputs))
        if op.name in _VIEWS:
            key = op.name, inputs, parameter(list(op.params.values()))
            same[op.outputs[0]] = first.setdefault(key, op.outputs[0])
    return replace(graph, ops=ops)


def _is_logaddexp(op: Op, types: list[Any]) -> bool:
    """Whether a `custom_jvp` call is JAX's own `logaddexp`, and not a user's variant of it."""
    if len(op.inputs) != 2 or not all(is_real(types[i]) for i in op.inputs):
        return False
    known = _logaddexp_call(*(types[i] for i in op.inputs))
    return known is not None and _source(op) == _source(known) and _body(op) == _body(known)


@lru_cache(maxsize=64)
def _logaddexp_call(x: Any, y: Any) -> Op | None:
    if x.dtype != y.dtype or (x.shape and y.shape and len(x.shape) != len(y.shape)):
        return None
    if any(1 not in pair and pair[0] != pair[1] for pair in zip(x.shape, y.shape, strict=False)):
        return None
    return next((op for op in trace(jnp.logaddexp, x, y).ops if op.name in CUSTOM_JVP), None)


def _source(op: Op) -> str:
    return next(bodies(op.params)).jaxpr.debug_info.func_src_info


def _body(op: Op) -> Any:
    return parameter(next(bodies(op.params)))


def _with_accurate_rule(op: Op, types: list[Any]) -> Op:
    """A `custom_jvp` call with any softmax in its rule rewritten. The rule keeps its meaning."""
    moving, body = rule_inputs(op, types), flatten(next(bodies(op.params)))
    if len(op.outputs) != 1 or not moving or not any(inner.name == "exp" for inner in body.ops):
        return op
    before = derivative_rule(op, types)
    rule = _Rewriter(before, nested=False).rewritten()
    if rule.ops == before.ops:
        return op
    function = jax.custom_jvp(lambda *arrays: op(*arrays)[0])
    function.defjvp(lambda xs, dots: (function(*xs), *rule(*xs, *(dots[k] for k in moving))))
    return replace(op, function=lambda *arrays, **_: function(*arrays))


def _inside(op: Op, types: list[Any]) -> Op:
    """A loop, a `cond`, a checkpoint or a custom derivative with its contents rewritten."""
    if op.name in CUSTOM_JVP:
        return _with_accurate_rule(op, types)
    if op.name not in _CONTROL_FLOW:
        return op

    def rewrite(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(rewrite, value))
        if not isinstance(value, ClosedJaxpr | Jaxpr):
            return value
        before = flatten(value)
        after = stabilised(before)
        if after.ops == before.ops:
            return value
        traced = jax.make_jaxpr(partial(after))(*(after.types[i] for i in after.inputs))
        if isinstance(value, ClosedJaxpr):
            return traced
        return value if traced.consts else traced.jaxpr  # an open jaxpr cannot hold arrays

    params = {name: rewrite(value) for name, value in op.params.items()}
    return op if params == op.params else replace(op, params=params)
