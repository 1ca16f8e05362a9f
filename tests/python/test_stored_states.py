"""Checkpoints that pass between a Trainer, a CheckpointState and ONNX Runtime's published files."""

from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import onnxtrain
from onnxtrain.api import CheckpointState, Module, Optimizer
from onnxtrain.optim import SGD, AdamW
from support import classifier, examples, normal, state_of

PUBLISHED = Path(__file__).parents[3] / "shared" / "ort-artifacts"
published = pytest.mark.skipif(not PUBLISHED.exists(), reason="needs ORT's published artifacts")
BATCH = examples(20)


def trained(**options):
    trainer = onnxtrain.Trainer(classifier(), **options)
    for _ in range(3):
        trainer.train_step(*BATCH)
    trainer.save("run.ckpt")
    return trainer


def convert(source, target, format, include_optimizer_state=True):
    state = CheckpointState.load_checkpoint(source)
    CheckpointState.save_checkpoint(state, target, include_optimizer_state, format=format)


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize("optimizer", [AdamW(), AdamW(amsgrad=True), SGD(), SGD(momentum=0.9)])
def test_a_trainers_run_survives_orts_format(optimizer):
    options = {"optimizer": optimizer, "frozen": "w1", "seed": 3}
    trainer, resumed = trained(**options), onnxtrain.Trainer(classifier(), **options)
    convert("run.ckpt", "theirs", "ort")
    parameters = dict(CheckpointState.load_checkpoint("theirs").parameters)
    values = {name: parameter.data for name, parameter in parameters.items()}
    np.testing.assert_equal(values, trainer.parameters() | trainer.statistics())
    assert {n for n, p in parameters.items() if not p.requires_grad} == {"w1", "mean", "var"}

    with pytest.raises(onnxtrain.Error, match="Load it as a CheckpointState"):
        resumed.load("theirs")
    convert("theirs", "ours", "onnxtrain")
    resumed.load("ours")
    assert resumed.train_step(*BATCH) == trainer.train_step(*BATCH)
    assert state_of(resumed) == state_of(trainer)


@pytest.mark.usefixtures("project")
def test_weights_alone_start_the_optimizer_anew():
    used, fresh = trained(), onnxtrain.Trainer(classifier())
    weights = used.parameters()
    convert("run.ckpt", "weights", "onnxtrain", include_optimizer_state=False)
    for trainer in used, fresh:
        trainer.load("weights")
        assert trainer.step == 0
        np.testing.assert_equal(trainer.parameters(), weights)
        trainer.train_step(*BATCH)
    assert state_of(used) == state_of(fresh)


def test_a_checkpoint_that_does_not_say_what_trains_loads():
    path = Path(__file__).with_name("first_release.ckpt")
    trainer = onnxtrain.Trainer(classifier(), frozen="w1")
    trainer.load(path)
    assert trainer.step == 1
    np.testing.assert_equal(trainer.parameters()["w2"], safetensors.numpy.load_file(path)["w2"])
    parameters = CheckpointState.load_checkpoint(path).parameters
    assert {name for name, p in parameters if not p.requires_grad} == {"w1", "mean", "var"}


@published
def test_version_1_loads():
    parameters = CheckpointState.load_checkpoint(
        PUBLISHED / "old-checkpoints/checkpoint_v1"
    ).parameters
    assert {name: (p.data.shape, p.requires_grad) for name, p in parameters} == {
        "fc1.weight": ((20, 10), False),
        "fc1.bias": ((20,), False),
        "fc2.weight": ((5, 20), True),
        "fc2.bias": ((5,), True),
    }


@published
def test_the_published_ort_files_train():
    folder = PUBLISHED / "ort-format"
    state = CheckpointState.load_checkpoint(folder / "checkpoint")
    module = Module(folder / "training_model.ort", state, folder / "eval_model.ort")
    optimizer = Optimizer(folder / "optimizer_model.ort", module)
    x, labels = normal(6, 10), np.arange(6) % 5

    def expected():
        w = {name: parameter.data.astype(float) for name, parameter in state.parameters}
        logits = np.maximum(x @ w["fc1.weight"].T + w["fc1.bias"], 0) @ w["fc2.weight"].T
        logits += w["fc2.bias"]
        return np.mean(np.log(np.exp(logits).sum(1)) - logits[range(6), labels])

    before = expected()
    assert module(x, labels) == pytest.approx(before, rel=1e-6)
    optimizer.step()
    assert module.eval()(x, labels) == pytest.approx(expected(), rel=1e-6)
    assert expected() < before
