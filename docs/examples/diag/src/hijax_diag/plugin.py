"""The hooks. The entry point in pyproject.toml names this module."""

import jax

import hijax
from hijax_diag import Diagonal, legacy

diagonal = hijax.primitive(lambda entries: Diagonal(entries), name="diagonal")


@hijax.hookimpl
def hijax_types():
    return {"hijax-diag/Diagonal": Diagonal}


@hijax.hookimpl
def hijax_primitives():
    return [diagonal, legacy.Softplus]


@hijax.hookimpl
def hijax_rule(primitive, transformation):
    """Supply the batch rule that `Softplus` lacks."""
    if isinstance(primitive, legacy.Softplus) and transformation == "batch":
        return lambda axis_data, args, dims: (legacy.softplus(*args), dims[0])
    return None


@hijax.hookimpl
def hijax_cases():
    import jax.numpy as jnp

    from hijax_testing import Case

    def vector(key):
        return (jax.random.normal(key, (4,)),)

    def matrices(key):
        first, second = jax.random.split(key)
        return jax.random.normal(first, (2, 4)), diagonal(*vector(second))

    return [
        Case("diagonal", diagonal, vector, jnp.diag, primitive=diagonal),
        Case("matmul", hijax.lift(jnp.matmul, strict=True), matrices, jnp.matmul),
        Case("softplus", legacy.softplus, vector, jax.nn.softplus, primitive=legacy.Softplus),
    ]
