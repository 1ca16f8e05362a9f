import numpy as np
import onnx
import pytest

from support import classifier, examples


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working folder with the three files that the docs speak of."""
    monkeypatch.chdir(tmp_path)
    onnx.save(classifier(), "model.onnx")
    for seed, name in enumerate(["train.npz", "test.npz"]):
        x, labels = examples(200, seed)
        np.savez(name, x=x, labels=labels)
    return tmp_path
