"""How much memory a computation takes, estimated before it is compiled."""

from jax.extend.core import Jaxpr, jaxprs_in_params


def footprint(jaxpr: Jaxpr) -> int:
    """Bytes of all its values, as if none were freed or fused, and of its largest inner call."""
    values = [variable.aval for equation in jaxpr.eqns for variable in equation.outvars]
    inner = [
        footprint(body) * max(1, equation.params.get("unroll", 1))
        for equation in jaxpr.eqns
        for body in jaxprs_in_params(equation.params)
    ]
    arrays = [value for value in values if hasattr(value, "dtype") and hasattr(value, "size")]
    own = sum(array.size * array.dtype.itemsize for array in arrays)
    return own + max(inner, default=0)
