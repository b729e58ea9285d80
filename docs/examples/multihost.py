"""A quantized weight sharded across two processes, checked against one process.

    python docs/examples/multihost.py

It starts both processes on this machine, and they talk over the loopback interface.
"""

import os
import socket
import subprocess
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np

import hijax
from hijax_qarray import matmul_q, quantize


def loss(x, q, out_sharding=None):
    y = matmul_q(x, q, out_sharding=out_sharding)
    return jnp.sum(y**2), y


def worker(port, rank):
    jax.distributed.initialize(f"127.0.0.1:{port}", 2, rank, initialization_timeout=60)
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(4, 128)).astype("f4"), rng.normal(size=(128, 64)).astype("f4")
    q = hijax.device_get(quantize(w, "int4", axis=0, group_size=32))
    gradient = hijax.jit(jax.grad(loss, (0, 1), has_aux=True), static_argnums=2)
    expected = jax.device_get(gradient(x, q))

    # Every process holds the whole weight on its host, and puts its own shards on its devices.
    mesh = jax.make_mesh((jax.device_count(),), ("i",))
    with jax.set_mesh(mesh):
        for spec in jax.P(None, "i"), jax.P("i", None):
            sharded = hijax.device_put(q, spec)
            assert not sharded.qvalue.is_fully_addressable
            found = jax.reshard(gradient(jax.device_put(x, jax.P()), sharded, jax.P()), jax.P())
            for got, want in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
                np.testing.assert_allclose(got, want, atol=1e-5 * np.abs(want).max())
            print(f"process {rank}: {jax.typeof(sharded)} agrees with one process", flush=True)

    # No process holds all of a sharded weight, so it is gathered before it is saved.
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "weight.safetensors")
        try:
            hijax.save(path, sharded)
        except TypeError as error:
            print(f"process {rank}: {error}", flush=True)
        assert not os.listdir(folder)
        with jax.set_mesh(mesh):
            hijax.save(path, hijax.reshard(sharded, jax.P()))
        np.testing.assert_array_equal(hijax.materialize(hijax.load(path)), hijax.materialize(q))
    jax.distributed.shutdown()


def main():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    env |= {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    workers = [
        subprocess.Popen([sys.executable, __file__, str(port), rank], env=env) for rank in "01"
    ]
    try:
        sys.exit(any([process.wait(timeout=180) for process in workers]))
    finally:
        for process in workers:
            process.kill()


if __name__ == "__main__":
    worker(*map(int, sys.argv[1:])) if sys.argv[1:] else main()
