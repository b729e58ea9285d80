"""A pytest plugin that makes the CPU compute as an accelerator would: `nox -s imitate`.

Float32 operands of products are rounded to TF32 for `--imitate gpu` and to bfloat16 for
`--imitate tpu`, unless the highest precision is asked for, and that platform's branches run.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax._src.interpreters import mlir
from jax._src.lib.mlir.dialects import hlo

from hijax_testing import _platform

MANTISSA_BITS = {"gpu": 10, "tpu": 7}


def pytest_addoption(parser):
    parser.addoption("--imitate", choices=list(MANTISSA_BITS), required=True)


def pytest_configure(config):
    name = config.getoption("imitate")
    for primitive in lax.dot_general_p, lax.conv_general_dilated_p:
        entry = (
            mlir._platform_specific_lowerings["cpu"].get(primitive) or mlir._lowerings[primitive]
        )
        mlir.register_lowering(primitive, rounding(entry.rule, MANTISSA_BITS[name]), "cpu")
    platform = {"gpu": "cuda", "tpu": "tpu"}[name]
    jax.lax.platform_dependent = lambda *args, default, **own: own.get(platform, default)(*args)
    _platform.matmul_error = lambda: _platform._MATMUL_ERROR[name]


def pytest_sessionstart(session):
    x = jnp.full((1, 1), 1 + 2.0**-12)
    assert x @ x == 1 < jnp.matmul(x, x, precision="highest"), "Products are not being rounded."


def rounding(rule, bits):
    def lower(context, *operands, precision, **params):
        if precision != (lax.Precision.HIGHEST,) * 2:
            operands = [
                hlo.reduce_precision(x, mlir.i32_attr(8), mlir.i32_attr(bits))
                if aval.dtype == jnp.float32
                else x
                for x, aval in zip(operands, context.avals_in)
            ]
        return rule(context, *operands, precision=precision, **params)

    return lower
