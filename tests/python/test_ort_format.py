"""Models in ONNX Runtime's .ort format."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import onnxtrain
from support import examples, normal, parse, run_in_onnxruntime

LEVELS = onnxruntime.GraphOptimizationLevel
GRAPH = """net (float[batch, 4] x) => (float[batch, 3] logits) <float zero = {0}> {
    a = Gemm<alpha = 0.5>(x, w1, b1)
    b = Relu(a)
    total = ReduceSum<keepdims = 0>(x)
    positive = Greater(total, zero)
    c = If(positive) <
        then_branch = yes () => (float[batch, 8] up) <float two = {2}> {
            t = Transpose<perm = [1, 0]>(b)  u = Mul(t, two)  up = Einsum<equation = "ij->ji">(u)
        },
        else_branch = no () => (float[batch, 8] down) { down = Tanh(b) }>
    logits = Gemm(c, w2, b2)
}"""
MODEL = parse(GRAPH, w1=normal(4, 8), b1=normal(8), w2=normal(8, 3), b2=normal(3))


def converted(folder, level=LEVELS.ORT_ENABLE_EXTENDED):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = level
    options.optimized_model_filepath = str(folder / "model.ort")
    onnxruntime.InferenceSession(MODEL.SerializeToString(), options)
    return folder / "model.ort"


@pytest.mark.parametrize("level", [LEVELS.ORT_DISABLE_ALL, LEVELS.ORT_ENABLE_EXTENDED], ids=str)
@pytest.mark.parametrize("source", [Path, Path.read_bytes], ids=["path", "bytes"])
def test_it_trains_like_the_onnx_file(tmp_path, level, source):
    path = converted(tmp_path, level)
    assert path.read_bytes()[4:8] == b"ORTM"
    ours, original = onnxtrain.Trainer(source(path)), onnxtrain.Trainer(MODEL)
    x, labels = examples(9)
    for batch in (x, labels), (-x[:7], labels[:7]), (-x, labels):
        assert ours.train_step(*batch) == pytest.approx(original.train_step(*batch), rel=1e-6)
    ours.export(tmp_path / "ours.onnx")
    original.export(tmp_path / "original.onnx")
    outputs = [run_in_onnxruntime(tmp_path / name, x) for name in ("ours.onnx", "original.onnx")]
    np.testing.assert_allclose(*outputs, rtol=1e-5)


def test_a_cut_file_is_refused(tmp_path):
    whole = converted(tmp_path).read_bytes()
    for size in range(0, len(whole) // 2, 13):
        with pytest.raises(onnxtrain.Error, match=r"cut short|empty"):
            onnxtrain.Trainer(whole[:size])


def test_changed_bytes_are_an_error_or_harmless(tmp_path):
    whole = np.fromfile(converted(tmp_path), np.uint8)
    random, refused = np.random.default_rng(0), 0
    for _ in range(2000):
        damaged = whole.copy()
        damaged[random.integers(len(whole), size=2)] = random.integers(256, size=2)
        try:
            onnxtrain.Trainer(damaged.tobytes(), threads=1).train_step(*examples(3))
        except onnxtrain.Error:
            refused += 1
    assert refused > 300
