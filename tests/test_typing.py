"""What a user's type checker sees."""

import ast
import inspect
import pathlib
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hijax

ROOT = pathlib.Path(__file__).resolve().parents[1]
USER = ROOT / "tests/typing/user.py"


@pytest.mark.slow
def test_mypy_finds_each_mistake_and_nothing_else():
    lines = enumerate(USER.read_text().splitlines(), 1)
    expected = {
        (str(n), line.rpartition("# error: ")[2]) for n, line in lines if "# error: " in line
    }
    # It shares the cache of the `lint` session.
    command = [sys.executable, "-m", "mypy", USER]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    found = set(re.findall(r"user\.py:(\d+): error: .*\[([a-z-]+)\]$", done.stdout, re.M))
    assert expected and found == expected, done.stdout + done.stderr


def test_the_bases_declare_only_what_values_have_and_add_nothing():
    @hijax.hitype("... n")
    class Normal(hijax.HiArray):
        mean: jax.Array = hijax.component("... n")
        size: int

        def materialize(self):
            return self.mean * self.size

    value = Normal(jnp.array([[1.0, 3.0, 2.0]]), 2)
    nodes = ast.walk(ast.parse(inspect.getsource(inspect.getmodule(hijax.HiArray))))
    declared = [node.name for node in nodes if isinstance(node, ast.FunctionDef)]
    assert declared and not [name for name in declared if not hasattr(value, name)]
    assert not isinstance(value, jax.Array) and value.size == 2
    np.testing.assert_array_equal(value.cumsum(), [2, 8, 12])
    assert jax.jit(lambda x: x.argmax())(value) == 1
