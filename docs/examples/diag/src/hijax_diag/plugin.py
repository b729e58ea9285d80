"""The hooks. The entry point in pyproject.toml names this module."""

import jax

import hijax
from hijax.operations import Dot
from hijax_diag import Diagonal, diagonal, legacy, matmul


@hijax.hookimpl
def hijax_types():
    return {"hijax-diag/Diagonal": Diagonal}


@hijax.hookimpl
def hijax_primitives():
    return [diagonal, matmul, legacy.Softplus]


@hijax.hookimpl
def hijax_overload(operation, operand_types):
    """Let `x @ d` reach `matmul` under `hijax.lift`. Anything else materializes `d`."""
    if not isinstance(operation, Dot):
        return None
    x, d = operand_types
    if not isinstance(x, hijax.ShapedArray) or not isinstance(d, Diagonal.Type) or d.ndim != 2:
        return None
    is_matmul = operation.contracting == ((x.ndim - 1,), (0,)) and not operation.batch[0]
    return matmul if is_matmul and x.dtype == d.dtype == operation.result_type(x, d).dtype else None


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

    rows = jax.P("i"), jax.P()
    return [
        Case("diagonal", diagonal, vector, jnp.diag, primitive=diagonal),
        Case("matmul", matmul, matrices, jnp.matmul, primitive=matmul, shardings=rows),
        Case("softplus", legacy.softplus, vector, jax.nn.softplus, primitive=legacy.Softplus),
    ]
