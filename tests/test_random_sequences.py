"""Random lives of a matrix of each bundled type, beside a dense twin in NumPy.

A life is a sequence of steps, merges, saves, loads and transformations. Most of them are exact, and
the twin follows them on its own. One that rounds must end no further from its target than the matrix
was before, and the twin then starts again from the result. `HIJAX_SEQUENCES` is the range of seeds,
as `start:stop`.
"""

import dataclasses
import os
import pathlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from test_random_programs import FORMATS, Draw

import hijax
from helpers import wide
from hijax_hub import Permuted
from hijax_masked import MaskedArray, masked
from hijax_qarray import Transformed, quantize, quantize_like
from hijax_rank1 import LoRA, lora, low_rank, merge_adapters, outer
from hijax_sparse import SparseMatrix, from_coo
from hijax_tuple import make_tup

N, LENGTH = 8, 8


def matrix(draw, *shape):
    return jnp.asarray(draw.array(np.float32, *(shape or (N, N))))


def quantized(draw, dense=None, axis=None):
    format = draw.one(FORMATS)
    options = {"axis": draw.one([0, 1]) if axis is None else axis}
    if not format.startswith(("mx", "nv")):
        options["group_size"] = draw.one([None, 4])
        options["scale_dtype"] = draw.one([None, "float16"])
    if format.startswith("int"):
        options |= draw.one(
            {"absmax": {}, "mse": {"calibration": "mse"}, "asymmetric": {"symmetric": False}}
        )
    return quantize(matrix(draw) if dense is None else dense, format, **options)


def transformed(draw):
    exponents = jnp.asarray(draw.rng.integers(-16, 16, N), jnp.int8)
    rotated = jnp.array(draw.one([True, False]))
    return Transformed(quantized(draw, axis=1), exponents, rotated, "oi", -1, 4)


TYPES = {
    "QArray": quantized,
    "Transformed": transformed,
    "Permuted": lambda d: Permuted(quantized(d, axis=1), jnp.asarray(d.rng.permutation(N))),
    "Rank1": lambda d: outer(matrix(d, N), matrix(d, N)),
    "LowRank": lambda d: low_rank(matrix(d, N, 3), matrix(d, 3, N)),
    "Shifted": lambda d: hijax.lift(lambda a: a + jnp.eye(N))(TYPES["LowRank"](d)),
    "LoRA": lambda d: lora(quantized(d), matrix(d, N, 2), matrix(d, 2, N), 0.5),
    "sparse": lambda d: from_coo(*d.rng.integers(N, size=(2, 20)), matrix(d, 20), (N, N)),
    "masked": lambda d: masked(matrix(d), d.rng.random((N, N)) < 0.3),
}


def row(stack):
    return hijax.from_arrays(jax.tree.map(lambda x: x[1], hijax.to_arrays(stack)))


def twice(w):
    return hijax.from_arrays(jax.tree.map(lambda x: jnp.stack([x, x]), hijax.to_arrays(w)))


MODES = {
    "eager": lambda f, w: f(w),
    "jax.jit": lambda f, w: jax.jit(lambda w: f(w))(w),
    "hijax.jit": lambda f, w: hijax.jit(lambda w: f(w))(w),
    "vmap": lambda f, w: row(hijax.jit(hijax.vmap(f))(twice(w))),
    "scan": lambda f, w: row(hijax.scan(lambda _, w: ((), f(w)), (), twice(w))[1]),
}
# These work on NumPy's arrays too. Each is exact, even for scales in float16.
UPDATES = {
    "transpose": lambda w: w.T,
    "negate": lambda w: -w,
    "double": lambda w: 2 * w,
    "halve": lambda w: w / 2,
    "average": lambda w: 0.5 * w + 0.5 * w,
    "flip": lambda w: w[::-1],
    "swap halves": lambda w: w[np.roll(np.arange(N), N // 2)],
}


def bits(tree):
    arrays = jax.tree.leaves(hijax.to_arrays(tree))
    return jax.tree.map(jax.typeof, tree), [np.asarray(x).tobytes() for x in arrays]


def gradient(w, direction):
    """That of a linear function, whose dense gradient is `direction`."""
    loss = lambda w: hijax.materialize(hijax.lift(jnp.vdot)(w, direction))
    return jax.jit(jax.grad(loss))(w)


@dataclasses.dataclass
class Life:
    draw: Draw
    folder: pathlib.Path
    w: object
    twin: np.ndarray

    def run(self, f):
        return self.draw.one(MODES)(f, self.w)

    def rounded(self, new, target, before):
        assert jax.typeof(new) == jax.typeof(before)
        weights = 1.0
        if isinstance(
            before, Transformed
        ):  # It rounds after scaling its inputs, which is its point.
            weights = np.expand_dims(2 ** (-wide(before.exponents) / 16), 1 - before.axis % 2)
        error, was = (np.linalg.norm((wide(x) - target) * weights) for x in (new, before))
        assert error <= was + 1e-5 * np.linalg.norm(target)
        self.w, self.twin = new, wide(new)

    def stepped(self, new, direction, step):
        """Follow a step along the gradient of `gradient`'s function."""
        w, change = self.w, step * wide(direction)
        assert jax.typeof(new) == jax.typeof(w)
        if isinstance(w, LoRA):
            left, right = wide(w.left), wide(w.right)
            left, right = left + w.scale * change @ right.T, right + w.scale * left.T @ change
            base = Life(self.draw, self.folder, w.base, wide(w.base))
            base.stepped(new.base, direction, step)
            self.w, self.twin = new, base.twin + w.scale * left @ right
        elif isinstance(w, SparseMatrix):
            pattern = wide(w.with_values(jnp.ones_like(w.values))) != 0
            self.w, self.twin = new, self.twin + change * pattern
        elif isinstance(w, MaskedArray):
            self.w, self.twin = new, self.twin + change * ~np.asarray(w.mask)
        elif isinstance(w, jax.Array):
            self.w, self.twin = new, self.twin + change
        else:
            self.rounded(new, self.twin + change, w)

    def zero_step(self):
        dot = gradient(self.w, matrix(self.draw))
        assert bits(self.run(lambda w: hijax.apply_tangent(w, dot, 0.0))) == bits(self.w)

    def tiny_steps(self):
        dot = gradient(self.w, matrix(self.draw))
        step = lambda _, w: hijax.apply_tangent(w, dot, 1e-9)
        self.w = hijax.fori_loop(0, 30, step, self.w)

    def step(self):
        direction, size = matrix(self.draw), self.draw.one([1e-3, -0.1, 1.0])
        dot = gradient(self.w, direction)
        self.stepped(self.run(lambda w: hijax.apply_tangent(w, dot, size)), direction, size)

    def resumed_optimizer(self):
        direction, rate = matrix(self.draw), self.draw.one([1e-6, 0.1])
        optimizer, dot = hijax.Optimizer(optax.sgd(rate, momentum=0.9)), gradient(self.w, direction)
        state = optimizer.init(self.w)
        hijax.save(path := self.folder / "state.safetensors", state)
        new, _ = hijax.jit(optimizer.step)(dot, hijax.load(path, like=state), self.w)
        self.stepped(new, direction, -rate)

    def adapt(self):
        if isinstance(self.w, LoRA | MaskedArray):
            return self.merge()
        size = self.draw.one([1e-7, 0.5])
        left, right = size * matrix(self.draw, N, 2), matrix(self.draw, 2, N)
        self.w, self.twin = lora(self.w, left, right), self.twin + wide(left) @ wide(right)

    def merge(self):
        if not isinstance(self.w, LoRA):
            return
        if hasattr(self.w.base, "reconciled"):
            self.rounded(merge_adapters(self.w, convert=quantize_like), self.twin, self.w.base)
        else:
            self.w = merge_adapters(self.w)

    def store(self):
        def as_a_file(w):
            hijax.save(path := self.folder / "w.safetensors", {"w": w})
            return hijax.load(path)["w"]

        ways = {
            "file": as_a_file,
            "in a tuple": lambda w: as_a_file(make_tup(w, jnp.ones(2))).elts[0],
            "pickle": lambda w: pickle.loads(pickle.dumps(w)),
            "host": lambda w: hijax.device_put(hijax.device_get(w)),
        }
        back = self.draw.one(ways)(self.w)
        assert bits(back) == bits(self.w)
        self.w = back

    def update(self):
        f = self.draw.one(UPDATES)
        self.w, self.twin = self.run(hijax.lift(f)), f(self.twin)

    def check(self):
        x = matrix(self.draw, 2, N)
        for found, wanted in (self.w, self.twin), (product(x, self.w), wide(x) @ self.twin):
            np.testing.assert_allclose(wide(found), wanted, 0, 2e-5 * np.abs(wanted).max())
        assert hijax.nbytes(self.w) <= 8 * self.twin.size * 4
        if isinstance(self.w, jax.Array):  # An update had no rule, or a merge gave an array.
            self.w = quantized(self.draw, self.w)
            self.twin = wide(self.w)


product = hijax.jit(hijax.lift(jnp.matmul))
EVENTS = "zero_step tiny_steps step step resumed_optimizer adapt merge store update update".split()  # noqa: SIM905


@pytest.mark.parametrize(
    "seed", range(*map(int, os.environ.get("HIJAX_SEQUENCES", f"0:{len(TYPES)}").split(":")))
)
@pytest.mark.promotes
@pytest.mark.slow
def test_a_random_life_agrees_with_its_dense_twin(seed, tmp_path):
    draw = Draw(seed, script=[list(TYPES)[seed % len(TYPES)]])
    w = draw.one(TYPES)(draw)
    life = Life(draw, tmp_path, w, wide(w))
    try:
        for _ in range(LENGTH):
            getattr(life, draw.one(EVENTS))()
            life.check()
    except Exception as error:
        error.add_note(
            f"The choices were {draw.choices}, and the matrix is a {jax.typeof(life.w)}."
        )
        raise
