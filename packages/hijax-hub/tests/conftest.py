import json

import numpy as np
import pytest
import safetensors.numpy

from hijax_hub import _assembly


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def in_pieces(monkeypatch):
    """Makes even a small tensor load a few rows at a time, as a large one does."""
    monkeypatch.setattr(_assembly, "WEIGHTS_AT_ONCE", 1)


@pytest.fixture
def folder(tmp_path):
    """Writes a model's folder from its tensors and its quantization_config."""

    def write(tensors, settings=None, **config):
        (path := tmp_path / "model").mkdir(exist_ok=True)
        tensors = {name: np.asarray(x, order="C") for name, x in tensors.items()}
        safetensors.numpy.save_file(tensors, path / "model.safetensors")
        config |= {"quantization_config": settings} if settings else {}
        (path / "config.json").write_text(json.dumps(config))
        return path

    return write
