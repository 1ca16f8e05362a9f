"""The Python interface: what it takes, what it returns, and what it leaves alone."""

import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import onnx
import pytest
import torch

import onnxtrain
from support import classifier, examples, normal, parse, run_in_onnxruntime, state_of


def test_a_model_is_a_path_bytes_or_a_proto(tmp_path):
    model, path = classifier(), tmp_path / "model.onnx"
    onnx.save(model, path)
    sources = [model, path, str(path), path.read_bytes(), bytearray(path.read_bytes())]
    assert len({onnxtrain.Trainer(source).train_step(*examples(8)) for source in sources}) == 1
    assert model == classifier()


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


def in_a_record(x):
    records = np.zeros(x.shape, [("tag", "u1"), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
        lambda x: x[::-1].copy()[::-1],
        lambda x: x.astype(x.dtype.newbyteorder(">")),
        lambda x: x.astype(np.float64),
        lambda x: x.astype(np.uint8) if x.ndim == 1 else x,
        lambda x: x.astype(np.int32)[:, None] if x.ndim == 1 else x,
        lambda x: torch.from_numpy(x).requires_grad_(x.ndim == 2),
        np.ndarray.tolist,
        unaligned,
        in_a_record,
    ],
)
def test_arrays_in_any_form(convert):
    trainer = onnxtrain.Trainer(classifier())
    x, labels = examples(8)
    assert trainer.eval_step(convert(x), convert(labels)) == trainer.eval_step(x, labels)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int16])
def test_narrow_inputs_are_widened(dtype):
    trainer = onnxtrain.Trainer(classifier())
    x, labels = examples(8)
    narrow = torch.from_numpy(x).to(dtype)
    assert trainer.eval_step(narrow, labels) == trainer.eval_step(narrow.float(), labels)


def test_arrays_by_name():
    trainer = onnxtrain.Trainer(classifier())
    x, labels = examples(8)
    expected = trainer.eval_step(x, labels)
    assert trainer.eval_step(labels=labels, x=x) == expected
    assert trainer.eval_step(x, target=labels) == expected
    data = {"features": x, "classes": labels, "names": np.array(["a", "b"])}
    assert trainer.evaluate(data, batch_size=3)["loss"] == pytest.approx(expected)


def test_results_are_copies_and_looking_changes_nothing():
    trainer, batch = (
        onnxtrain.Trainer(classifier(), optimizer=onnxtrain.optim.SGD(lr=1)),
        examples(8),
    )
    before, given = state_of(trainer), [array.copy() for array in batch]
    parameters, gradients = trainer.parameters(), trainer.gradients(*batch)
    trainer.eval_step(*batch)
    trainer.parameters()["w1"][:] = 0
    assert state_of(trainer) == before
    trainer.train_step(*batch)
    after = trainer.parameters()
    del trainer
    for name, gradient in gradients.items():
        np.testing.assert_array_equal(after[name], parameters[name] - gradient)
    assert all(map(np.array_equal, batch, given))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"w1", "b1", "scale", "shift", "w2", "b2", "mean", "var"}),
        ({"trainable": "*2"}, {"w2", "b2"}),
        ({"trainable": ["w?", "b1"], "frozen": ["w1"]}, {"w2", "b1"}),
        ({"frozen": ["mean", "w*", "b1"]}, {"scale", "shift", "b2"}),
        ({"trainable": ["scale", "mean", "var"]}, {"scale", "mean", "var"}),
    ],
)
def test_only_the_chosen_change(options, expected):
    trainer = onnxtrain.Trainer(classifier(), **options)
    _, before = state_of(trainer)
    trainer.train_step(*examples(8))
    assert {name for name, data in state_of(trainer)[1].items() if data != before[name]} == expected


def test_dropout_follows_the_mode_and_the_seed():
    graph = """net (float[n] x) => (float cost) <float rate = {0.25}> {
        y = Mul(x, p)
        z = Dropout(y, rate)
        cost = ReduceSum<keepdims = 0>(z)
    }"""
    ones = np.ones(100_000, np.float32)

    def masks(**options):
        trainer = onnxtrain.Trainer(
            parse(graph, p=ones), "cost", onnxtrain.optim.SGD(lr=0), **options
        )
        assert trainer.eval_step(ones) == len(ones)
        first = trainer.gradients(ones)["p"]
        assert trainer.train_step(ones) == pytest.approx(first.sum())
        return first, trainer.gradients(ones)["p"]

    first, second = masks(threads=1)
    assert np.unique(first) == pytest.approx([0, 1 / 0.75])
    assert np.mean(first == 0) == pytest.approx(0.25, abs=0.005)
    assert np.mean((first == 0) & (second == 0)) == pytest.approx(0.25**2, abs=0.005)
    np.testing.assert_array_equal(masks(threads=3)[0], first)
    assert not np.array_equal(masks(seed=1)[0], first)


def test_fit_without_shuffling_is_a_loop_of_steps():
    (x, labels), held_out = examples(50), examples(21, seed=1)
    fitted, stepped = onnxtrain.Trainer(classifier()), onnxtrain.Trainer(classifier())
    history = fitted.fit((x, labels), 2, 16, held_out, shuffle=False)
    for record in history:
        losses = [stepped.train_step(x[i : i + 16], labels[i : i + 16]) for i in range(0, 50, 16)]
        assert record["loss"] == pytest.approx(np.average(losses, weights=[16, 16, 16, 2]))
        assert record["validation_loss"] == pytest.approx(stepped.eval_step(*held_out))
    assert state_of(fitted) == state_of(stepped)


def test_a_last_row_on_its_own_does_not_break_batch_norm():
    trainer = onnxtrain.Trainer(classifier())
    trainer.fit(examples(33), batch_size=16)
    assert trainer.step == 2


def test_the_export_is_the_same_graph_in_inference_form(tmp_path):
    model = classifier()
    onnx.helper.set_model_props(model, {"classes": "a,b,c"})
    trainer = onnxtrain.Trainer(model, optimizer=onnxtrain.optim.AdamW(lr=0.02))
    x, labels = examples(400)
    accuracy = trainer.fit((x, labels), epochs=10, validation=(x, labels))[-1][
        "validation_accuracy"
    ]
    trainer.export(tmp_path / "trained.onnx")

    trained = onnx.load(tmp_path / "trained.onnx")
    onnx.checker.check_model(trained, full_check=True)
    assert np.mean(run_in_onnxruntime(trained, x).argmax(1) == labels) == pytest.approx(accuracy)
    assert accuracy > 0.9
    assert (trained.opset_import, trained.metadata_props) == (
        model.opset_import,
        model.metadata_props,
    )
    assert (trained.graph.input, trained.graph.output) == (model.graph.input, model.graph.output)
    _, norm, _, dropout, _ = trained.graph.node
    assert (len(norm.output), norm.attribute[0].i, len(dropout.input)) == (1, 0, 2)


def test_external_data_and_unsorted_nodes(tmp_path):
    model = classifier()
    nodes = list(model.graph.node)[::-1]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    expected = onnxtrain.Trainer(classifier()).train_step(*examples(8))
    assert onnxtrain.Trainer(tmp_path / "m.onnx").train_step(*examples(8)) == expected


def wide_model():
    graph = "net (float[n, 512] x) => (float[n, 512] y) { y = MatMul(x, w) }"
    return onnxtrain.Trainer(parse(graph, w=normal(512, 512)), "mse", threads=2)


@pytest.fixture
def handles_ctrl_c():
    """A process that a shell starts in the background ignores it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("handles_ctrl_c")
def test_ctrl_c_stops_fit_which_does_not_hold_the_gil():
    trainer, x = wide_model(), normal(256, 512)
    timer = threading.Timer(0.2, signal.raise_signal, [signal.SIGINT])
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        trainer.fit((x, x), epochs=10**9, progress=False)
    assert trainer.step > 0


def test_two_threads_take_turns():
    shared, alone, x = wide_model(), wide_model(), normal(64, 512)
    threads = [
        threading.Thread(target=lambda: [shared.train_step(x, x) for _ in range(20)])
        for _ in range(2)
    ]
    for thread in threads:
        thread.start()
    for _ in range(40):
        alone.train_step(x, x)
    for thread in threads:
        thread.join()
    assert state_of(shared) == state_of(alone)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_train():
    trainer, x = wide_model(), normal(64, 512)
    expected = trainer.eval_step(x, x)
    time.sleep(0.01)  # Lets the workers fall asleep.
    if (child := os.fork()) == 0:
        signal.alarm(20)
        loss = trainer.train_step(x, x)
        del trainer
        os._exit(loss != expected)
    assert os.waitpid(child, 0)[1] == 0


def test_importing_needs_only_numpy():
    code = "import sys, onnxtrain; assert not {'onnx', 'torch', 'google'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
