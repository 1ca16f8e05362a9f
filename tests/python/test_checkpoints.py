import resource
import signal

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import onnxtrain
from onnxtrain.optim import SGD, AdamW
from support import classifier, examples, normal, parse, state_of

DATA = examples(70)


@pytest.mark.parametrize("optimizer", [AdamW(amsgrad=True), SGD(0.1, momentum=0.9, dampening=0.5)])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, optimizer):
    unbroken, first = (
        onnxtrain.Trainer(classifier(), optimizer=optimizer, seed=-7) for _ in range(2)
    )
    history = unbroken.fit(DATA, epochs=5)
    first.fit(DATA, epochs=2)
    first.save(tmp_path / "run.ckpt")
    second = onnxtrain.Trainer(classifier(), optimizer=optimizer)
    second.load(tmp_path / "run.ckpt")
    resumed = second.fit(DATA, epochs=3)
    assert state_of(second) == state_of(unbroken)
    assert [(r["epoch"], r["loss"]) for r in resumed] == [
        (r["epoch"], r["loss"]) for r in history[2:]
    ]


def test_an_interrupted_epoch_resumes_at_its_row(tmp_path):
    data = examples(400_000)
    unbroken, first, second = (onnxtrain.Trainer(classifier()) for _ in range(3))
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)
    with pytest.raises(KeyboardInterrupt):
        first.fit(data, epochs=2, batch_size=8)
    signal.signal(signal.SIGVTALRM, previous)
    assert 0 < first.step < 50_000
    first.save(tmp_path / "run.ckpt")
    second.load(tmp_path / "run.ckpt")
    assert second.fit(data, 2, 8)[0]["loss"] == unbroken.fit(data, 2, 8)[0]["loss"]
    assert state_of(second) == state_of(unbroken)


def test_it_is_a_safetensors_file_in_the_models_layout(tmp_path):
    graph = "net (float[n, 2, 5, 5] x) => (float[n, 4, 3, 4] y) { y = Conv(x, kernel) }"
    model = parse(graph, kernel=normal(4, 2, 3, 2))
    trainer, batch = onnxtrain.Trainer(model, "mse"), (normal(3, 2, 5, 5), normal(3, 4, 3, 4))
    np.testing.assert_array_equal(trainer.parameters()["kernel"], normal(4, 2, 3, 2))
    gradient = trainer.gradients(*batch)["kernel"]
    trainer.train_step(*batch)
    trainer.save(tmp_path / "run.ckpt")

    tensors = safetensors.numpy.load_file(tmp_path / "run.ckpt")
    np.testing.assert_array_equal(tensors["kernel"], trainer.parameters()["kernel"])
    np.testing.assert_allclose(tensors["optimizer/exp_avg/kernel"], 0.1 * gradient, rtol=1e-6)
    with safetensors.safe_open(tmp_path / "run.ckpt", "np") as file:
        metadata = file.metadata()
    assert (metadata["format_version"], metadata["step"]) == ("1", "1")

    safetensors.numpy.save_file(tensors, tmp_path / "copy.ckpt", metadata)
    other = onnxtrain.Trainer(model, "mse")
    other.load(tmp_path / "copy.ckpt")
    assert state_of(other) == state_of(trainer)
    safetensors.numpy.save_file(tensors, tmp_path / "new.ckpt", metadata | {"format_version": "2"})
    with pytest.raises(onnxtrain.Error, match=r"format version 2.*Update onnxtrain"):
        other.load(tmp_path / "new.ckpt")


@pytest.fixture
def saved(tmp_path):
    trainer = onnxtrain.Trainer(classifier())
    trainer.fit(DATA)
    trainer.save(tmp_path / "run.ckpt")
    return tmp_path / "run.ckpt"


def test_any_flipped_bit_or_cut_is_refused(saved):
    whole = saved.read_bytes()
    flipped = [
        whole[:i] + bytes([whole[i] ^ 1 << i % 8]) + whole[i + 1 :] for i in range(len(whole))
    ]
    trainer = onnxtrain.Trainer(classifier())
    before = state_of(trainer)
    for damaged in flipped + [whole[:i] for i in range(0, len(whole), 7)]:
        saved.write_bytes(damaged)
        with pytest.raises(onnxtrain.Error, match=r"run\.ckpt"):
            trainer.load(saved)
    assert state_of(trainer) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": SGD()}, "saved with AdamW, but this trainer uses SGD"),
        ({"optimizer": AdamW(amsgrad=True)}, "no 'optimizer/max_exp_avg_sq/w1'"),
        ({"frozen": "w1"}, "'optimizer/exp_avg/w1', which this trainer does not"),
    ],
)
def test_a_checkpoint_of_another_run_is_refused(saved, options, message):
    trainer = onnxtrain.Trainer(classifier(), **options)
    before = state_of(trainer)
    with pytest.raises(onnxtrain.Error, match=message):
        trainer.load(saved)
    assert state_of(trainer) == before


def test_a_folder_is_not_a_checkpoint(tmp_path):
    trainer = onnxtrain.Trainer(classifier())
    for call in (trainer.load, trainer.save, trainer.export):
        with pytest.raises(onnxtrain.Error, match="is a folder"):
            call(tmp_path)


@pytest.mark.parametrize("method", ["save", "export"])
def test_a_failed_write_leaves_the_old_file(saved, method):
    before = saved.read_bytes()
    write = getattr(onnxtrain.Trainer(classifier()), method)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
    try:
        with pytest.raises(onnxtrain.Error, match="cannot write"):
            write(saved)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]
