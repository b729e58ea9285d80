"""`strict` and `explain` answer for the device that is described. `nox -s compile` checks the answers."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import hijax
from hijax_qarray import quantize
from hijax_rank1 import lora
from hijax_testing import described_gpu

WEIGHTS = {
    "plain": lambda q: q,
    "adapted": lambda q: lora(q, jnp.ones((256, 2)), jnp.ones((2, 256))),
}


@pytest.fixture(scope="module")
def q():
    return quantize(jnp.ones((256, 256)), "nf4", axis=0, group_size=32)


@pytest.mark.parametrize("kind", WEIGHTS)
def test_many_rows_build_the_weight_only_on_an_accelerator(q, kind):
    w, x = WEIGHTS[kind](q), jnp.ones((512, 256))
    one = x[:1]
    assert all(step.fused for step in hijax.explanation(jnp.matmul, x, w))
    with described_gpu():
        assert all(step.fused for step in hijax.explanation(jnp.matmul, one, w))
        [step] = [step for step in hijax.explanation(jnp.matmul, x, w) if not step.fused]
        assert step.reason.startswith("on cuda, with 512 rows") and step.nbytes == 256 * 256 * 4
        with pytest.raises(hijax.MaterializationError, match="on cuda, with 512 rows"):
            hijax.jit(hijax.lift(jnp.matmul, strict=True)).trace(x, w)


def test_a_product_that_a_primitive_wraps(q):
    @hijax.hitype("m n")
    class Wrapper:
        base: object = hijax.component("m n")

        def materialize(self):
            return hijax.materialize(self.base)

    @hijax.overload(Wrapper, hijax.operations.Dot)
    def dot(op, x, w):
        return hijax.primitive(lambda x, w: x @ w.base, name="wrapped")(x, w)

    args = jnp.ones((512, 256)), Wrapper(q)
    with described_gpu():
        assert not all(step.fused for step in hijax.explanation(jnp.matmul, *args))


def test_a_kernel_counts_only_on_its_own_platform(q):
    class Plugin:
        def __init__(self, platform):
            self.platform = platform

        @hijax.hookimpl
        def hijax_kernel(self, primitive, platform):
            is_taken = platform == self.platform and hasattr(primitive, "dot")
            return (lambda x, q: x) if is_taken else None

    x = jnp.ones((512, 256))
    for platform in "cuda", "cpu":
        hijax.register_plugin(Plugin(platform), "a kernel")
        try:
            with described_gpu():
                assert hijax.explanation(jnp.matmul, x, q)[0].fused == (platform == "cuda")
        finally:
            hijax.unregister_plugin("a kernel")


def test_a_convolution_builds_its_kernel():
    kernel, x = quantize(jnp.ones((64, 64, 3)), axis=(1, 2)), jnp.ones((1, 64, 8))
    convolve = lambda x, w: lax.conv(x, w, (1,), "SAME")
    tpu = jax.sharding.AbstractDevice("TPU v5", 1, "tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=tpu)):
        assert hijax.explanation(convolve, x, kernel)[0].reason.startswith("on tpu")


@pytest.mark.parametrize(
    ("rows", "format", "options"),
    [
        (512, "fp8_e4m3", {}),
        (512, "fp8_e4m3", {"activations": "fp8_e4m3", "gradients": "fp8_e5m2"}),
        (32, "nf4", {"gradients": "int8"}),
        (32, "nf4", {"activations": "fp8_e4m3"}),
    ],
)
def test_grouped_experts_that_are_decoded(rows, format, options):
    convert = lambda w: quantize(w, format, axis=1, group_size=32, **options)
    f = lambda x, w, sizes: hijax.lift(lax.ragged_dot, strict=True)(x, convert(w), sizes)
    x, w = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((rows, 256), (4, 256, 256)))
    reason = "on cuda.*with 512 rows" if rows == 512 else r"on cuda.*\d rows"
    refused = pytest.raises(hijax.MaterializationError, match=reason)
    # From JAX 0.11, hijax-qarray-gpu's kernel would take these.
    with described_gpu(), hijax.use_kernels(False), refused:
        jax.eval_shape(f, x, w, jax.ShapeDtypeStruct((4,), jnp.int32))
