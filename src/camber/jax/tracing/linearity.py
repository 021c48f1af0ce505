"""Finds a `custom_vjp` whose backward rule is not linear in the cotangent, as clipping is not.

The results of such a rule depend on how cotangents are scaled and added before it, so it defines no
Jacobian. Selecting by a comparison, which is how a rule removes NaN, does not count.
"""

from collections.abc import Iterable

from camber.jax.tracing.graph import CUSTOM_VJP, Graph, Op, bodies, derivative_rule, flatten

# Products and quotients are not among these, as an iterative linear solver takes them too.
_NONLINEAR = frozenset({
    "abs", "ceil", "clamp", "floor", "logistic", "max", "min", "round", "rsqrt", "sign", "sqrt",
    "tanh",
})  # fmt: skip


def nonlinear_rule(graph: Graph, sources: Iterable[int]) -> str | None:
    """The name of such a rule's operation, if the rule lies between `sources` and the outputs."""
    for op in _on_the_way(graph, sources):
        if op.name in CUSTOM_VJP and (found := _in_rule(op, graph)):
            return found
        for body in map(flatten, bodies(op.params)):
            if found := nonlinear_rule(body, body.inputs):
                return found
    return None


def _on_the_way(graph: Graph, sources: Iterable[int]) -> list[Op]:
    """The operations that a derivative by `sources` passes."""
    reached, live = graph.differentiable_in(sources), graph.feeding(graph.outputs)
    return [op for op in graph.ops if op.carries(live) and reached.intersection(op.inputs)]


def _in_rule(call: Op, graph: Graph) -> str | None:
    try:
        rule = derivative_rule(call, graph.types)
    except Exception:  # the rule raises again when the function is differentiated
        return None
    names = (op.name for op in _on_the_way(rule, rule.inputs[len(call.inputs) :]))
    return next((name for name in names if name in _NONLINEAR), None)
