"""What `calibrate` gains and costs, beside plain rounding and llama.cpp. Name parts to run only those.

Language models are calibrated on the Python Language Reference, as the running interpreter has it
(copyright the Python Software Foundation), and measured on the prose in docs/examples/text.txt.
"""

import argparse
import concurrent.futures
import ctypes
import functools
import multiprocessing
import pathlib
import re
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import llama_cpp
import numpy as np
from model_files import quantize_in_llama_cpp
from timing import table

import hijax
from hijax_hub import load_model, save_gguf
from hijax_hub._run.budget import reference_manual
from hijax_hub._run.text import Text
from hijax_qarray import calibrate, quantize_tree

sys.path.append(str(pathlib.Path(__file__).parents[1] / "docs" / "examples"))
import gpt2
import llama

Weights = dict[str, Any]

SMALL, LARGER = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
WINDOW, SAMPLES, MEASURED = 512, 8192, 2048
GROUPS = {"group_size": 32, "scale_dtype": "float16"}
OURS = ("int3", "int4", "iq4_nl", "int5")
THEIRS = ("Q4_0", "IQ4_NL", "Q5_0")
BUDGETS = [2.5, 3.5, 4.5, 6]
MIXES = ("IQ2_S", "IQ3_S", "IQ4_XS", "IQ4_NL", "Q4_K_S", "Q4_K_M", "Q5_K_M")
GGUF_NAMES = {
    "self_attn.q": "attn_q",
    "self_attn.k": "attn_k",
    "self_attn.v": "attn_v",
    "self_attn.o": "attn_output",
    "mlp.gate": "ffn_gate",
    "mlp.up": "ffn_up",
    "mlp.down": "ffn_down",
}


def windows(tokens: list[int], count: int) -> np.ndarray:
    return np.array(tokens[:count], np.int32).reshape(-1, WINDOW)


@jax.jit
def divergence(reference: jax.Array, other: jax.Array) -> jax.Array:
    """The mean KL divergence, from logits."""
    p, q = jax.nn.log_softmax(reference), jax.nn.log_softmax(other)
    return (jnp.exp(p) * (p - q)).sum(axis=-1).mean()


def bits(weights: Weights, select: str) -> float:
    chosen = [value for name, value in weights.items() if re.search(select, name)]
    return 8 * hijax.nbytes(chosen) / sum(value.size for value in chosen)


class Point(NamedTuple):
    bits: float
    divergence: float

    def cells(self) -> list[str]:
        return [f"{self.bits:.2f}", f"{self.divergence:.4f}"]


class _Noting:
    """Stands in for a projection, and notes the mean square of each input, as llama-imatrix does."""

    def __init__(self, weight: jax.Array) -> None:
        self.weight, self.squares = weight, None

    def astype(self, _: object) -> "_Noting":
        return self

    T = property(lambda self: self)

    def __rmatmul__(self, x: jax.Array) -> jax.Array:
        self.squares = jnp.mean(x * x, axis=0)
        return x @ self.weight.T


class Smol:
    """A SmolLM2 in float32, and the two texts. Only its projections are ever quantized."""

    def __init__(self, name: str) -> None:
        self.folder = llama.fetch(name)
        weights, config, vocabulary = load_model(self.folder)
        self.dense = {key: weights.pop(key).astype("float32") for key in list(weights)}
        model = llama.Llama.from_config(config)
        self.logits = lambda weights, tokens: model(weights, tokens)[0]
        # The peers' tests run this beside Transformers, and so with the older `tokenizers`.
        encode = functools.partial(Text(vocabulary).encode, with_ends=True)
        self.samples = windows(encode(reference_manual()), SAMPLES)
        self.text = windows(encode(gpt2.TEXT.read_text("utf-8-sig")), MEASURED)
        self._run = hijax.jit(hijax.lift(self.logits, strict=True))
        self._files = tempfile.TemporaryDirectory()
        self.calibrated = functools.cache(self._calibrated)
        self.their_file = functools.cache(self._their_file)

    @functools.cached_property
    def reference(self) -> list[jax.Array]:
        return [self._run(self.dense, tokens) for tokens in self.text]

    def _from_reference(self, logits: Callable[[np.ndarray], Any]) -> float:
        return float(np.mean(list(map(divergence, self.reference, map(logits, self.text)))))

    def measure(self, weights: Weights, lifted: bool = False) -> Point:
        """Unless `lifted`, the weights are decoded first, so that one compiled model serves all."""
        run = functools.partial(self._run, weights if lifted else hijax.materialize(weights))
        return Point(bits(weights, llama.PROJECTIONS), self._from_reference(run))

    def rounded(self, format: str) -> Weights:
        options = {"select": llama.PROJECTIONS, "axis": -1, "calibration": "signed", **GROUPS}
        return quantize_tree(self.dense, format, **options)

    def _calibrated(self, format: str, method: str = "best", **more: Any) -> Weights:
        options = {"select": llama.PROJECTIONS, "axis": -1, "method": method, **GROUPS, **more}
        return calibrate(self.logits, self.dense, self.samples, format, **options)

    def within(self, budgets: list[float], **options: Any) -> list[Weights]:
        options = {"bits": budgets, "select": llama.PROJECTIONS, **options}
        return calibrate(self.logits, self.dense, self.samples, **options)

    def saved(self, name: str, weights: Weights) -> pathlib.Path:
        save_gguf(
            path := pathlib.Path(self._files.name, f"{name}.gguf"), weights, source=self.folder
        )
        return path

    @functools.cached_property
    def importance(self) -> dict[bytes, np.ndarray]:
        """llama.cpp's importance matrix for the samples, under GGUF's names."""

        @jax.jit
        def squares(weights: Weights, tokens: jax.Array) -> Weights:
            noting = {k: _Noting(w) for k, w in weights.items() if re.search(llama.PROJECTIONS, k)}
            self.logits(weights | noting, tokens)
            return {name: found.squares for name, found in noting.items()}

        def renamed(name: str) -> bytes:
            layer, module = re.findall(r"(\d+)\.(.*)_proj", name)[0]
            return f"blk.{layer}.{GGUF_NAMES[module]}.weight".encode()

        found = [jax.device_get(squares(self.dense, tokens)) for tokens in self.samples]
        return {renamed(k): np.mean([own[k] for own in found], axis=0) for k in found[0]}

    @functools.cached_property
    def _float_file(self) -> pathlib.Path:
        return self.saved("F32", self.dense)

    def _their_file(self, name: str) -> pathlib.Path:
        """llama.cpp's own mix of types of this name, made with the importance matrix."""
        entry, floats = llama_cpp.llama_model_imatrix_data, ctypes.POINTER(ctypes.c_float)
        entries = [entry(k, x.ctypes.data_as(floats), x.size) for k, x in self.importance.items()]
        target = self._float_file.with_stem(name)
        quantize_in_llama_cpp(
            self._float_file,
            target,
            name,
            imatrix=(entry * (len(entries) + 1))(*entries),
            token_embedding_type=llama_cpp.GGML_TYPE_F32,
            output_tensor_type=llama_cpp.GGML_TYPE_F32,
        )
        return target

    def theirs(self, name: str) -> Weights:
        found = load_model(self.their_file(name)).weights
        return self.dense | {k: w for k, w in found.items() if re.search(llama.PROJECTIONS, k)}

    def in_llama_cpp(self, path: pathlib.Path) -> float:
        threads = {"n_threads": 1, "n_threads_batch": 1}
        model = llama_cpp.Llama(str(path), n_ctx=WINDOW, logits_all=True, verbose=False, **threads)

        def logits(tokens: np.ndarray) -> np.ndarray:
            model.reset()
            model.eval(tokens.tolist())
            return model.scores.copy()

        return self._from_reference(logits)


smol = functools.cache(Smol)


def as_table(found: dict[str, dict[str, Point]]) -> str:
    rows = [
        [how, name, *point.cells()] for how, own in found.items() for name, point in own.items()
    ]
    return table(["SmolLM2-135M", "Format", "Bits", "KL"], rows)


def budgets(chart: pathlib.Path | None) -> str:
    model = smol(SMALL)
    measured = lambda trees: {f"bits={n}": model.measure(w) for n, w in zip(BUDGETS, trees)}
    found = {
        "calibrate, a budget, before tuning": measured(model.within(BUDGETS, tuning_steps=0)),
        "calibrate, one format": {name: model.measure(model.calibrated(name)) for name in OURS},
        "llama.cpp, importance matrix": {n: model.measure(model.theirs(n)) for n in MIXES},
    }
    if chart:
        draw(found, chart)
    return as_table(found | {"calibrate, a budget": measured(model.within(BUDGETS))})


def formats() -> str:
    model = smol(SMALL)
    found = {
        "calibrate": {name: model.measure(model.calibrated(name)) for name in OURS},
        'calibrate, "plain"': {
            name: model.measure(model.calibrated(name, "plain")) for name in ("int4", "iq4_nl")
        },
        "llama.cpp, importance matrix": {n: model.measure(model.theirs(n)) for n in THEIRS},
        "quantize_tree": {name: model.measure(model.rounded(name)) for name in OURS},
    }
    return as_table(found)


def draw(found: dict[str, dict[str, Point]], path: pathlib.Path) -> None:
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    figure, panel = pyplot.subplots(figsize=(8, 5.4), layout="constrained")
    (title, curve), *others = found.items()
    panel.plot(*zip(*curve.values()), color="#1f6fb2", marker="o", label=title)
    for (how, points), (colour, marker) in zip(others, [("#2a9d8f", "D"), ("#d1661f", "s")]):
        panel.scatter(*zip(*points.values()), color=colour, marker=marker, label=how)
        for name, point in points.items():
            # A label goes on the left if another point is just to the right.
            near = lambda p, at=point: abs(np.log(p.divergence / at.divergence)) < 0.15
            is_left = any(0 < p.bits - point.bits < 0.4 and near(p) for p in points.values())
            place = {"xytext": (-7 if is_left else 7, 0), "textcoords": "offset points"}
            side = {"ha": "right" if is_left else "left", "va": "center"}
            panel.annotate(name, point, color=colour, **place, **side)
    panel.set(yscale="log", xlabel="Bits a weight", ylabel="KL divergence from float32")
    panel.set_title("SmolLM2-135M. Lower and further left is better")
    panel.yaxis.set_major_locator(matplotlib.ticker.LogLocator(subs=(1, 2, 5)))
    panel.yaxis.set_major_formatter("{x:g}")
    panel.margins(x=0.12)
    panel.grid(alpha=0.25)
    panel.legend()
    panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def in_llama_cpp() -> str:
    model, rows = smol(SMALL), []
    for ours, theirs in ("int4", "Q4_0"), ("iq4_nl", "IQ4_NL"):
        files = model.saved("ours", model.calibrated(ours, "plain")), model.their_file(theirs)
        rows.append([theirs, *(f"{model.in_llama_cpp(file):.4f}" for file in files)])
    return table(["KL, run by llama.cpp", "Our file", "Its own"], rows)


def larger() -> str:
    model = Smol(LARGER)
    found = {
        "quantize_tree, iq4_nl": model.rounded("iq4_nl"),
        "calibrate, iq4_nl": model.calibrated("iq4_nl"),
        "bits=4.5, before tuning": model.within([4.5], tuning_steps=0)[0],
    }
    rows = [[how, *model.measure(weights).cells()] for how, weights in found.items()]
    return table(["SmolLM2-360M", "Bits", "KL"], rows)


def perplexity() -> str:
    name = "openai-community/gpt2"
    tokenizer = gpt2.read_tokenizer(name)
    dense = gpt2.stacked(gpt2.read_params(gpt2.fetch(name, "model.safetensors")))
    text = np.array(tokenizer.encode(gpt2.TEXT.read_text()).ids, np.int32)[: MEASURED + 1]
    options = {"select": gpt2.BLOCK_MATRICES, "axis": -2, "group_size": 32}
    samples = windows(tokenizer.encode(reference_manual()).ids, SAMPLES)
    models = {
        "float32": dense,
        "quantize_tree": quantize_tree(dense, "int4", **options),
        "calibrate": calibrate(gpt2.model, dense, samples, "int4", **options),
    }
    found = {how: gpt2.evaluate(params, text, how)[0] for how, params in models.items()}
    rows = [[how, f"{x:.2f}", f"{x / found['float32'] - 1:+.1%}"] for how, x in found.items()]
    return table(["GPT-2, int4", "Perplexity", "Change"], rows)


def resnet(weights: Weights, images: jax.Array) -> jax.Array:
    """ResNet-18, under timm's names."""

    def layer(x: jax.Array, convolution: str, norm: str, stride: int = 1) -> jax.Array:
        kernel = weights[f"{convolution}.weight"]
        padding = [(kernel.shape[-1] // 2,) * 2] * 2
        x = jax.lax.conv_general_dilated(x, kernel, (stride, stride), padding)
        names = "running_mean", "running_var", "weight", "bias"
        mean, variance, scale, bias = (weights[f"{norm}.{name}"][:, None, None] for name in names)
        return (x - mean) * jax.lax.rsqrt(variance + 1e-5) * scale + bias

    x = jax.nn.relu(layer(images, "conv1", "bn1", 2))
    padding = (0, 0), (0, 0), (1, 1), (1, 1)
    x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 1, 3, 3), (1, 1, 2, 2), padding)
    for at in (f"layer{stage}.{block}" for stage in range(1, 5) for block in range(2)):
        stride = 2 if f"{at}.downsample.0.weight" in weights else 1
        y = jax.nn.relu(layer(x, f"{at}.conv1", f"{at}.bn1", stride))
        x = layer(x, f"{at}.downsample.0", f"{at}.downsample.1", 2) if stride == 2 else x
        x = jax.nn.relu(x + layer(y, f"{at}.conv2", f"{at}.bn2"))
    return x.mean(axis=(2, 3)) @ weights["fc.weight"].T + weights["fc.bias"]


def crops(names: list[str], count: int) -> Iterator[np.ndarray]:
    """Batches of 8 random crops of photographs that scikit-image ships, all CC0 or public domain."""
    from skimage import data

    photographs, random = [getattr(data, name)() for name in names], np.random.default_rng(0)

    def crop(image: np.ndarray) -> np.ndarray:
        image = image if image.ndim == 3 else np.stack([image] * 3, axis=-1)
        top, left = (random.integers(size - 224) for size in image.shape[:2])
        piece = image[top : top + 224, left : left + 224] / 255
        return ((piece - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).transpose(2, 0, 1)

    for start in range(0, count, 8):
        chosen = (photographs[n % len(names)] for n in range(start, start + 8))
        yield np.stack(list(map(crop, chosen)), dtype=np.float32)


def images() -> str:
    dense = hijax.load(gpt2.fetch("timm/resnet18.a1_in1k", "model.safetensors"))
    options = {"select": r"layer.*(conv\d|downsample\.0)\.weight", "axis": 1, **GROUPS}
    samples = crops(["astronaut", "rocket", "immunohistochemistry", "brick"], 64)
    run = jax.jit(resnet)

    def logits(weights: Weights) -> np.ndarray:
        weights, batches = hijax.materialize(weights), crops(["chelsea", "coffee", "camera"], 96)
        return np.concatenate([run(weights, batch) for batch in batches])

    reference, rows = logits(dense), []
    for how, weights in (
        ("quantize_tree", quantize_tree(dense, "int4", calibration="signed", **options)),
        ("calibrate", calibrate(resnet, dense, samples, "int4", **options)),
    ):
        found = logits(weights)
        point = Point(bits(weights, options["select"]), float(divergence(reference, found)))
        rows.append([how, *point.cells(), f"{np.mean(found.argmax(1) == reference.argmax(1)):.0%}"])
    return table(["ResNet-18, int4", "Bits", "KL", "Same first class"], rows)


def _spent(tokens: int, max_bytes: int, budget: float | None) -> list[str]:
    peak = lambda: f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f}"
    model = Smol(SMALL)
    model.samples, before = model.samples[: tokens // WINDOW], peak()
    clocks = lambda: np.array([time.perf_counter(), time.process_time()])
    began = clocks()
    if budget:
        model.within([budget], max_bytes=max_bytes)
    else:
        model.calibrated("iq4_nl", max_bytes=max_bytes)
    what, seconds = f"bits={budget}" if budget else "iq4_nl", clocks() - began
    return [
        what,
        f"{tokens:,}",
        f"{max_bytes >> 20} MiB",
        *map("{:.0f}".format, seconds),
        before,
        peak(),
    ]


def cost() -> str:
    """Each run has a process of its own. The memory is right only on Linux."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        runs = (
            (SAMPLES, 2**31, 4.5),
            (SAMPLES, 2**31, None),
            (1024, 2**31, None),
            (1024, 2**27, None),
        )
        rows = list(pool.map(_spent, *zip(*runs)))
    return table(
        ["", "Tokens", "max_bytes", "Seconds", "CPU seconds", "GiB before", "Peak GiB"], rows
    )


def main() -> None:
    parts = {
        "cost": cost,
        "budgets": lambda: budgets(options.chart),
        "formats": formats,
        "gguf": in_llama_cpp,
        "gpt2": perplexity,
        "360m": larger,
        "resnet": images,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}")
    parser.add_argument("--chart", type=pathlib.Path, help="where to draw the budgets' chart")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no benchmark named {sorted(unknown)}")
    for part in options.parts or parts:
        print(parts[part](), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
