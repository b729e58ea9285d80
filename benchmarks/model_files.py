"""The files that whole_model.py runs, and the logits that they should give. Each is made once."""

import ctypes
import functools
import json
import pathlib
import re
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import contender
import jax
import numpy as np
from llama import ENDS, PROJECTIONS, fetch
from llamas import OtherLlama
from tokenizers import Tokenizer

import hijax
from hijax_hub import load_model, save_gguf
from hijax_hub.llama import Llama
from hijax_qarray import QArray, Transformed, quantize_like

TEXT = pathlib.Path(__file__).parents[1] / "docs" / "examples" / "text.txt"
GROUPS = {"int4": 32, "iq4_nl": 32, "int8": None}


def quantize_in_llama_cpp(
    source: pathlib.Path, target: pathlib.Path, kind: str, **settings: object
) -> None:
    """`settings` are fields of llama.cpp's `llama_model_quantize_params`."""
    import llama_cpp

    llama_cpp.set_verbose(False)
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    for name, value in settings.items():
        setattr(params, name, value)
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(params)):
        raise RuntimeError(f"llama.cpp could not quantize {source} to {kind}.")


class Files:
    """Those of SmolLM2 in one size, kept in `folder`."""

    def __init__(self, size: str, folder: pathlib.Path) -> None:
        self.source, self._folder = fetch(f"HuggingFaceTB/SmolLM2-{size}-Instruct"), folder / size
        self.config = json.loads((self.source / "config.json").read_text())
        self._folder.mkdir(parents=True, exist_ok=True)

    def _once(self, name: str, write: Callable[[pathlib.Path], object]) -> pathlib.Path:
        if not (path := self._folder / name).exists():
            write(draft := path.with_stem("draft " + path.stem))
            draft.rename(path)
        return path

    def tokens(self) -> pathlib.Path:
        def write(path: pathlib.Path) -> None:
            tokenizer = Tokenizer.from_file(str(self.source / "tokenizer.json")).compile()
            np.save(path, np.int32(tokenizer.encode(TEXT.read_text()).ids))

        return self._once("tokens.npy", write)

    def quantized(self, format: str, baseline: str | None = None) -> pathlib.Path:
        """By this hijax, or by the one that the Python `baseline` has, with the options of 0.1.0."""
        common = {} if baseline else {"scale_dtype": "float16", "activations": "int8"}
        own = {"format": format, "group_size": GROUPS[format]}
        signed = {"calibration": "signed"} if format != "int8" and not baseline else {}
        options = json.dumps({PROJECTIONS: common | own | signed, ENDS: common})
        command = [baseline or sys.executable, contender.__file__, "quantize", self.source]
        write = lambda path: subprocess.run([*command, path, options], check=True)
        return self._once(f"{format}{' baseline' * bool(baseline)}.safetensors", write)

    def arranged(self, format: str, style: str) -> pathlib.Path:
        """The same weights, for an `OtherLlama`."""
        other = OtherLlama.from_config(self.config, style)
        arrange = hijax.lift(other.arrange, strict=True)
        write = lambda path: hijax.save(path, arrange(hijax.load(self.quantized(format))))
        return self._once(f"{format} {other.scanned, other.in_out, other.fused}.safetensors", write)

    def transformed(self, format: str) -> pathlib.Path:
        """As `calibrate` would give them, with every input both scaled and rotated."""

        def transform(q: QArray) -> Transformed:
            exponents = jax.random.randint(jax.random.key(0), q.shape[1:], -16, 16).astype("int8")
            w = Transformed(q, exponents, jax.numpy.array(True), roles="oi", axis=-1, block=32)
            return quantize_like(hijax.materialize(q), w)

        def write(path: pathlib.Path) -> None:
            weights = hijax.load(self.quantized(format))
            is_chosen = lambda name: re.search(PROJECTIONS, name)
            hijax.save(
                path, weights | {k: transform(q) for k, q in weights.items() if is_chosen(k)}
            )

        return self._once(f"{format} transformed.safetensors", write)

    def gguf(self, kind: str) -> pathlib.Path:
        """Quantized by llama.cpp."""

        def write_floats(path: pathlib.Path) -> None:
            weights = {k: w.astype("float32") for k, w in load_model(self.source).weights.items()}
            save_gguf(path, weights, source=self.source)

        def write(path: pathlib.Path) -> None:
            quantize_in_llama_cpp(self._once("F32.gguf", write_floats), path, kind)

        return self._once(f"{kind}.gguf", write)

    @functools.cached_property
    def logits(self) -> Callable[[Any, np.ndarray], jax.Array]:
        model = Llama.from_config(self.config)
        return hijax.jit(hijax.lift(lambda weights, tokens: model(weights, tokens)[0]))

    def expected(self, file: pathlib.Path, work: str) -> np.ndarray:
        """The logits of the file's weights as float32 arrays, which meet no kernel."""
        positions, step, room = contender.WORK[work]
        length = max(room, contender.PROMPT)

        def write(path: pathlib.Path) -> None:
            weights = load_model(file).weights if file.suffix == ".gguf" else hijax.load(file)
            with hijax.use_kernels(False):
                logits = self.logits(hijax.materialize(weights), np.load(self.tokens())[:length])
            np.save(path, logits[-contender.PROMPT :])

        last = np.load(self._once(f"{file.stem} {length}.npy", write))
        return last[np.array(positions[step - 1 :: step]) - length]
