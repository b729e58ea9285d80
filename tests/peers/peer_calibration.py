"""`calibrate` against llama.cpp with an importance matrix, on the same two texts."""

import importlib
import pathlib
import sys

import pytest

BENCHMARKS = pathlib.Path(__file__).resolve().parents[2] / "benchmarks"


@pytest.fixture(scope="module")
def model():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [str(BENCHMARKS), *sys.path])
        benchmark = importlib.import_module("calibration")
    return benchmark.Smol(benchmark.SMALL)


@pytest.mark.parametrize(
    ("ours", "theirs", "most"), [("iq4_nl", "IQ4_NL", 0.9), ("int4", "Q4_0", 0.7)]
)
def test_the_best_method_diverges_less(model, ours, theirs, most):
    found = model.measure(model.calibrated(ours), lifted=True)
    peer = model.measure(model.theirs(theirs))
    print(f"\n{ours} {found}, {theirs} {peer}, ratio {found.divergence / peer.divergence:.2f}")
    assert found.bits <= 4.6 and found.divergence <= most * peer.divergence


@pytest.mark.parametrize(("ours", "theirs"), [("iq4_nl", "IQ4_NL"), ("int4", "Q4_0")])
def test_a_plain_result_beats_its_own_file_in_llama_cpp(model, ours, theirs):
    files = model.saved("ours", model.calibrated(ours, "plain")), model.their_file(theirs)
    found, peer = map(model.in_llama_cpp, files)
    print(f"\n{theirs} in llama.cpp: KL {found:.4f} from our file, {peer:.4f} from its own")
    assert found < peer and files[0].stat().st_size <= files[1].stat().st_size
