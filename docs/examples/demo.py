"""A short tour: the plugins, a quantized value in a jaxpr, and a small quantized model."""

import jax
import jax.numpy as jnp

import hijax
from hijax_qarray import matmul_q, quantize, quantize_model


def mlp(params, x):
    for layer in params[:-1]:
        x = jax.nn.gelu(x @ layer["kernel"] + layer["bias"])
    return x @ params[-1]["kernel"] + params[-1]["bias"]


def main():
    print("Plugins")
    for plugin in hijax.plugins():
        print(f"  {plugin.name:<12}{plugin.distribution} {plugin.version}  {plugin.error or ''}")

    print("\nA quantized array is one value, of one type")
    print(jax.make_jaxpr(lambda x, w: matmul_q(x, quantize(w)))(jnp.ones((2, 3)), jnp.ones((3, 4))))

    sizes, keys = (256, 512, 512, 10), jax.random.split(jax.random.key(0), 4)
    params = [
        {"kernel": jax.random.normal(key, (m, n)) / m**0.5, "bias": jnp.zeros(n)}
        for key, m, n in zip(keys, sizes, sizes[1:])
    ]
    x = jax.random.normal(keys[-1], (32, sizes[0]))
    exact, model = mlp(params, x), hijax.jit(hijax.lift(mlp, strict=True))

    print("\nAn MLP that was written for arrays")
    print(f"  {'float32':<10}{hijax.nbytes(params):>10,} bytes")
    for format in "int4", "int8":
        small = quantize_model(mlp, params, x, format)
        error = jnp.linalg.norm(model(small, x) - exact) / jnp.linalg.norm(exact)
        print(f"  {format:<10}{hijax.nbytes(small):>10,} bytes, output error {error:.2%}")

    found = jax.grad(lambda p: jnp.mean(model(p, x) ** 2))(small)[0]["kernel"]
    wanted = jax.grad(lambda p: jnp.mean(mlp(p, x) ** 2))(params)[0]["kernel"]
    error = jnp.linalg.norm(found - wanted) / jnp.linalg.norm(wanted)
    print(f"\nThe gradient of a {jax.typeof(small[0]['kernel'])} is a {jax.typeof(found)},")
    print(f"within {error:.2%} of the float32 model's.")


if __name__ == "__main__":
    main()
