"""Compiling for a GPU on a machine that has none, to see what a program writes to memory.

XLA's GPU compiler comes in JAX's CUDA plugin, and needs only a description of the chip. Nothing runs
and nothing is tuned, so the result shows the compiler's default choices, and says nothing of speed.
"""

import contextlib
import dataclasses
import functools
import importlib.util
import mmap
import pathlib
import re
from collections.abc import Callable, Iterator

import jax
from jax.experimental import topologies

import hijax
from hijax.typing import Tree
from hijax_testing._runner import ConformanceError

# Each chip's name in the plugin, and its multiprocessors.
_CHIPS = {
    "A100": ("NVIDIA A100-SXM4-80GB", 108),
    "H100": ("NVIDIA H100 80GB HBM3", 132),
    "B200": ("NVIDIA B200", 148),
}
_INSTALL = (
    "pip install jax==0.12.1; pip install --no-deps jax-cuda13-pjrt==0.12.1 "
    "jax-cuda13-plugin==0.12.1 nvidia-cuda-nvcc nvidia-nvvm"
)
# The instructions of a compiled program that start nothing on the device.
_FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier"}
_CONTROL = {"while", "conditional", "call"}
_mosaic_chips: list[str] = []


@dataclasses.dataclass(frozen=True)
class Compiled:
    """What XLA made of a program.

    Attributes:
        temporary_bytes: The memory that it needs besides its arguments and results.
        launches: How many kernels and copies it starts. Those in a loop count once.
        loops: How many loops it has.
        text: The optimized program, as HLO.
    """

    temporary_bytes: int
    launches: int
    loops: int
    text: str = dataclasses.field(repr=False)


@contextlib.contextmanager
def described_gpu(chip: str = "H100") -> Iterator[None]:
    """Trace for an "A100", "H100" or "B200", so that `hijax.explain` and `strict` answer for it."""
    if chip not in _CHIPS:
        raise ValueError(f"The chip must be one of {', '.join(_CHIPS)}, not {chip!r}.")
    device = jax.sharding.AbstractDevice(*_CHIPS[chip], "cuda")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        yield


@functools.cache
def _device(chip: str) -> jax.Device:  # type: ignore[name-defined, unused-ignore]
    package = importlib.util.find_spec("jax_plugins") and importlib.util.find_spec(
        "jax_plugins.xla_cuda13"
    )
    if not package or not package.origin:
        raise ImportError(f"Compiling for a GPU needs JAX's CUDA plugin, but no GPU: {_INSTALL}")
    # The plugin holds each chip's description as a string that ends in a zero byte.
    with (
        pathlib.Path(package.origin).with_name("xla_cuda_plugin.so").open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as library,
    ):
        name = library.find(f'device_description_str: "{_CHIPS[chip][0]}"'.encode())
        if name < 0:
            raise ImportError(f"This CUDA plugin does not describe the {chip}. Try: {_INSTALL}")
        start, stop = library.rfind(b"gpu_device_info {", 0, name), library.find(b"\0", name)
        config = library[start:stop].decode()
    topology = topologies.get_topology_desc(chip, "cuda", target_config=config, topology="1x1x1")
    return topology.devices[0]


def compile_for_gpu(f: Callable[..., Tree], *args: Tree, chip: str = "H100") -> Compiled:
    """Compile `f(*args)` for an "A100", "H100" or "B200". It needs JAX's CUDA plugin, but no GPU.

    Only the types of the arguments matter, so they may come from `jax.eval_shape`.

    Set `JAX_PLATFORMS=cpu`. Mosaic keeps to the first chip that a process compiles for, so use a
    process for each. A real device also tunes its dots, and may choose otherwise.
    """
    with described_gpu(chip):
        there = jax.sharding.make_single_device_sharding(_device(chip))
        placed = lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=there)
        on_arrays = jax.jit(lambda arrays: hijax.to_arrays(f(*hijax.from_arrays(arrays))))
        lowered = on_arrays.lower(jax.tree.map(placed, hijax.to_arrays(args)))
        if "mosaic_gpu" in lowered.as_text():
            _mosaic_chips.append(chip)
            if _mosaic_chips[0] != chip:
                raise RuntimeError(
                    f"Mosaic keeps to the first chip that a process compiles for, here the "
                    f"{_mosaic_chips[0]}. Compile for the {chip} in another process."
                )
        compiled = lowered.compile()
    text, memory = compiled.as_text(), compiled.memory_analysis()
    assert text is not None and memory is not None
    opcodes = list(_executed(text))
    launches = sum(opcode not in _FREE | _CONTROL for opcode in opcodes)
    return Compiled(memory.temp_size_in_bytes, launches, opcodes.count("while"), text)


def _executed(text: str) -> Iterator[str]:
    """The opcodes of the entry computation, and of the loops and branches that it reaches."""
    found = re.findall(r"^(ENTRY )?%([\w.\-]+) [^\n]*\{\n(.*?)^\}", text, re.M | re.S)
    bodies = {name: body for _, name, body in found}
    waiting = [name for is_entry, name, _ in found if is_entry]
    while waiting:
        for opcode, rest in re.findall(r"= .*?[\]})] ([a-z\-]+)\((.*)", bodies[waiting.pop()]):
            yield opcode
            if opcode in _CONTROL:
                waiting += [name for name in re.findall(r"%([\w.\-]+)", rest) if name in bodies]


def check_fused_on_gpu(
    f: Callable[..., Tree],
    *args: Tree,
    chip: str = "H100",
    temporary_bytes: int | None = None,
    launches: int = 8,
    loops: int = 0,
) -> Compiled:
    """Raise `ConformanceError` unless `f(*args)`, compiled for the chip, builds no dense array.

    Args:
        f: The function, such as `hijax.lift(jnp.matmul)`.
        *args: As for `compile_for_gpu`. Use real sizes, since the compiler's choices depend on them.
        chip: As for `compile_for_gpu`.
        temporary_bytes: The temporaries must stay under this. The default is a quarter of what the
            largest hi argument would take in bfloat16.
        launches: The most kernels and copies that it may start.
        loops: The most loops. One over pieces of a weight would need little memory, but be slow.
    """
    if temporary_bytes is None:
        parts = jax.tree.leaves(hijax.to_arrays(args), is_leaf=_is_opened)
        if not (sizes := [part.type.size for part in parts if _is_opened(part)]):
            raise ValueError("No argument is a hi value, so pass `temporary_bytes`.")
        temporary_bytes = max(sizes) // 2
    found = compile_for_gpu(f, *args, chip=chip)
    excesses = [
        f"{count:,} {what}, where {limit:,} are allowed"
        for what, count, limit in [
            ("bytes of temporaries", found.temporary_bytes, temporary_bytes - 1),
            ("launches", found.launches, launches),
            ("loops", found.loops, loops),
        ]
        if count > limit
    ]
    if excesses:
        raise ConformanceError(
            f"Compiled for the {chip}, it has {' and '.join(excesses)}. To see which operation is to "
            "blame, print `compile_for_gpu(...).text`."
        )
    return found


def _is_opened(node: object) -> bool:
    return hasattr(node, "components") and hasattr(node, "type")
